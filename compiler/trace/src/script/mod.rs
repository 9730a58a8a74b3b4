//! Writes the plan's script: the calls between its graphs, its side effects and its ending.

mod jumps;
mod values;
mod written;

use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use stoker_ir::TensorType;
use stoker_ir::graph::{Effect, Graph, Op};
use stoker_ir::guard::{Check, Guards, Literal, Path};
use stoker_ir::script::{Action, Ending, LiveFrame, Make, Script, Var};
use stoker_record::{Recording, TensorId};

use crate::Obj;
use crate::breaks::{self, BreakCode};
use crate::frames::Frame;
use crate::known::address;
use crate::outside::journal::Callee;
use crate::tracer::{Args, Tracer};

/// Why a finished recording cannot be used after all.
type Refusal = (&'static BreakCode, String);

#[derive(Default)]
pub struct Builder<'py> {
    vars: u32,
    /// Lookups, which come first of all.
    found: Vec<Action>,
    /// What follows them, before the first graph.
    prelude: Vec<Action>,
    /// What follows each finished graph.
    blocks: Vec<Vec<Action>>,
    /// What follows the graph that is being recorded.
    current: Vec<Action>,
    lookups: FxHashMap<Make, Var>,
    built: FxHashMap<usize, (Obj<'py>, Var)>,
    /// Lists and dicts whose items are being built. Meeting one again means that it holds itself.
    unfinished: Vec<usize>,
    /// Cells are filled last, since a function may be in its own closure.
    empty_cells: Vec<(Obj<'py>, Var)>,
    /// The program's containers are up to date for whatever is built from here on.
    effects_are_made: bool,
    tensors: FxHashMap<TensorId, Var>,
    inputs: FxHashMap<TensorId, (Path, Obj<'py>)>,
}

impl<'py> Builder<'py> {
    pub fn add_input(&mut self, id: TensorId, path: Path, real: &Obj<'py>) {
        self.inputs.insert(id, (path, real.clone()));
    }

    pub fn add_adopted(&mut self, id: TensorId, real: Var) {
        self.tensors.insert(id, real);
    }

    fn new_var(&mut self) -> Var {
        self.vars += 1;
        Var(self.vars - 1)
    }

    fn emit(&mut self, make: Make) -> Var {
        if let Some(var) = self.lookups.get(&make) {
            return *var;
        }
        let var = self.new_var();
        if matches!(make, Make::Found(_) | Make::Literal(_) | Make::Global { .. }) {
            self.lookups.insert(make.clone(), var);
            self.found.push(Action::Let(var, make));
        } else {
            self.current.push(Action::Let(var, make));
        }
        var
    }

    /// Gives an input the sizes and strides that the traced code left it with.
    fn restride(&mut self, id: TensorId, ty: &TensorType) {
        let mut args = vec![self.tensor(id)];
        for sizes in [&ty.sizes, &ty.strides] {
            let sizes = sizes.iter().map(|size| self.emit(Make::Int(size.clone()))).collect();
            args.push(self.emit(Make::Tuple(sizes)));
        }
        let callee =
            self.emit(Make::Global { module: "torch._C".to_owned(), name: "TensorBase.as_strided_".to_owned() });
        self.current.push(Action::Commit);
        self.emit(Make::Call { callee, args, keywords: Vec::new() });
    }

    /// To count a write that eager then makes again is harmless, so this commits to nothing.
    fn count_write(&mut self, id: TensorId) {
        let args = vec![self.tensor(id)];
        let callee =
            self.emit(Make::Global { module: "torch.autograd.graph".to_owned(), name: "increment_version".to_owned() });
        self.emit(Make::Call { callee, args, keywords: Vec::new() });
    }

    fn tensor(&mut self, id: TensorId) -> Var {
        if let Some((path, _)) = self.inputs.get(&id) {
            return self.emit(Make::Found(*path));
        }
        let var = self.tensors.get(&id).copied().unwrap_or_else(|| self.new_var());
        self.tensors.insert(id, var);
        var
    }
}

/// A script that lacks only its graphs.
pub struct Draft<'py> {
    builder: Builder<'py>,
    ending: Ending,
    /// Where each outside object was found, for those that a graph takes as they are.
    origins: FxHashMap<usize, Path>,
}

impl<'py> Draft<'py> {
    /// Says why not, if the graphs cannot write one of the caller's views as eager does.
    pub fn guard_written_views(&self, recording: &Recording, guards: &mut Guards) -> Result<(), &'static str> {
        written::guard_views(&self.builder, recording, guards)
    }

    pub fn complete(
        self,
        py: Python<'py>,
        recording: Recording,
        guards: &mut Guards,
    ) -> Result<(Script, Vec<Graph>), Refusal> {
        let Draft { mut builder, ending, origins } = self;
        let written = written::guard_inputs(&builder, &recording, guards)?;
        guard_offsets(&builder, &recording, guards);
        let mut blocks = std::mem::take(&mut builder.blocks);
        blocks.resize_with(recording.segments.len() - 1, Vec::new);
        blocks.push(std::mem::take(&mut builder.current));
        let (mut actions, mut graphs) = (Vec::new(), Vec::new());
        for (segment, block) in recording.segments.into_iter().zip(blocks) {
            segment.touched.iter().for_each(|id| builder.count_write(*id));
            actions.append(&mut builder.current);
            if !(segment.graph.nodes.is_empty() && segment.graph.outputs.is_empty() && segment.graph.writes.is_empty())
            {
                let mut objects = Vec::new();
                for object in &segment.objects {
                    if let Ok(built) = object.bind(py).cast_exact::<Placeholder>() {
                        objects.push(built.get().0);
                        continue;
                    }
                    let lost =
                        || (breaks::OPAQUE_VALUE, "an operator takes an object that was made while tracing".to_owned());
                    objects.push(builder.emit(Make::Found(*origins.get(&address(object.bind(py))).ok_or_else(lost)?)));
                }
                let inputs = segment.inputs.iter().map(|&id| builder.tensor(id)).collect();
                let outputs = segment.outputs.iter().map(|&id| builder.tensor(id)).collect();
                if !graphs.is_empty() && !segment.graph.partial_writes().is_empty() {
                    actions.push(Action::Commit);
                }
                actions.push(Action::Graph { graph: graphs.len(), inputs, objects, outputs });
                // A later graph that fails could not take these draws back.
                if draws(&segment.graph) {
                    actions.push(Action::Commit);
                }
                graphs.push(segment.graph);
            }
            for (id, ty) in &segment.restrided {
                builder.restride(*id, ty);
            }
            actions.append(&mut builder.current);
            actions.extend(block);
        }
        guards.written = written;
        let actions = builder.found.into_iter().chain(builder.prelude).chain(actions).collect();
        Ok((Script { vars: builder.vars, actions, ending }, graphs))
    }
}

fn draws(graph: &Graph) -> bool {
    graph.nodes.iter().any(|node| matches!(&node.op, Op::Aten(aten) if aten.effect == Effect::Random))
}

fn guard_offsets(builder: &Builder<'_>, recording: &Recording, guards: &mut Guards) {
    for (id, offset) in &recording.offsets {
        for (path, check) in &mut guards.checks {
            if let Check::Tensor(spec) = check
                && builder.inputs.get(id).is_some_and(|(own, _)| own == path)
            {
                spec.offset = Some(*offset);
            }
        }
    }
}

/// Stands for an object that only the running script will have. Nothing can be done with it but pass it on.
#[pyclass(frozen, immutable_type, module = "stoker._native")]
pub struct Placeholder(Var);

impl<'py> Tracer<'_, 'py> {
    fn emit(&self, make: Make) -> Var {
        self.effects.builder.borrow_mut().emit(make)
    }

    pub fn global(&self, module: &str, name: &str) -> Var {
        self.emit(Make::Global { module: module.to_owned(), name: name.to_owned() })
    }

    fn emit_call(&self, callee: Var, args: &[Var]) -> Var {
        self.emit(Make::Call { callee, args: args.to_vec(), keywords: Vec::new() })
    }

    /// Builds a call's arguments, but does not make it yet.
    fn prepare_call(&self, callee: Var, args: &Args<'py>) -> PyResult<Make> {
        let values = args.values().map(|value| self.build(value)).collect::<PyResult<_>>()?;
        Ok(Make::Call { callee, args: values, keywords: args.keywords.iter().map(|(name, _)| name.clone()).collect() })
    }

    fn build_callee(&self, callee: &Callee<'py>) -> PyResult<Var> {
        match callee {
            Callee::Value(callee) | Callee::From { callee, .. } => self.build(callee),
            Callee::Global(module, name) => Ok(self.global(module, name)),
        }
    }

    /// For a literal that is known only once the trace has ended.
    pub fn reserve_literal(&self) -> Var {
        self.effects.builder.borrow_mut().new_var()
    }

    pub fn define_literal(&self, var: Var, literal: Literal) {
        self.effects.builder.borrow_mut().found.push(Action::Let(var, Make::Literal(literal)));
    }

    pub fn found_var(&self, path: Path) -> Var {
        self.emit(Make::Found(path))
    }

    /// Ends the present graph, and makes a call on real values before the next one. A `visible` one must never be repeated.
    pub fn call_between_graphs(&self, callee: Callee<'py>, args: &Args<'py>, visible: bool) -> PyResult<Var> {
        let call = self.prepare_call(self.build_callee(&callee)?, args)?;
        if visible {
            self.commit();
        }
        let result = self.emit(call);
        self.end_graph().map(|()| result)
    }

    /// Makes a visible call, which takes only constants and the program's own objects, before the first graph.
    pub fn call_before_graphs(&self, callee: Callee<'py>, args: &Args<'py>) -> PyResult<Var> {
        self.in_prelude(|| {
            let call = self.prepare_call(self.build_callee(&callee)?, args)?;
            self.commit();
            Ok(self.emit(call))
        })
    }

    /// Whether a visible call comes before the first graph.
    pub fn has_drawn(&self) -> bool {
        self.effects.builder.borrow().prelude.contains(&Action::Commit)
    }

    /// Makes such a call ahead of any visible one, and leaves the entry to eager unless its result is true.
    pub fn require(&self, callee: Callee<'py>, args: &Args<'py>) -> PyResult<()> {
        self.ahead_of_commits(|| {
            let holds = self.emit(self.prepare_call(self.build_callee(&callee)?, args)?);
            self.act(Action::Require(holds));
            Ok(())
        })
    }

    /// Makes a call of that kind, and gives its result.
    pub fn call_at_entry(&self, callee: Callee<'py>, args: &Args<'py>) -> PyResult<Var> {
        self.ahead_of_commits(|| self.call_after_graph(callee, args))
    }

    /// Holds a lock of the program's from before the first graph, or from the present one's end.
    pub fn hold(&self, lock: &Obj<'py>, from_entry: bool) -> PyResult<()> {
        let hold = || self.build(lock).map(|lock| self.act(Action::Hold(lock)));
        if from_entry { self.ahead_of_commits(hold) } else { hold() }
    }

    /// Makes a call that changes nothing, once the present graph has run.
    pub fn call_after_graph(&self, callee: Callee<'py>, args: &Args<'py>) -> PyResult<Var> {
        Ok(self.emit(self.prepare_call(self.build_callee(&callee)?, args)?))
    }

    /// `fits` says whether the plan's effects still fit the program's state.
    pub fn recheck(&self, fits: Var) {
        self.act(Action::Recheck(fits));
    }

    fn act(&self, action: Action) {
        self.effects.builder.borrow_mut().current.push(action);
    }

    fn ahead_of_commits<T>(&self, emit: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let result = self.apart(emit);
        let prelude = &mut self.effects.builder.borrow_mut().prelude;
        let at = prelude.iter().position(|action| *action == Action::Commit).unwrap_or(prelude.len());
        prelude.splice(at..at, result.1);
        result.0
    }

    /// For a value that holds only constants and the program's own objects.
    pub fn build_before_graphs(&self, value: &Obj<'py>) -> PyResult<Var> {
        self.in_prelude(|| self.build(value))
    }

    /// Moves whenever the script gains an action that is more than a lookup.
    pub fn script_length(&self) -> usize {
        self.effects.builder.borrow().vars as usize - self.effects.builder.borrow().lookups.len()
    }

    fn in_prelude<T>(&self, emit: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let (result, actions) = self.apart(emit);
        self.effects.builder.borrow_mut().prelude.extend(actions);
        result
    }

    /// Gives the actions that `emit` makes, for the caller to place before the first graph.
    fn apart<T>(&self, emit: impl FnOnce() -> T) -> (T, Vec<Action>) {
        let later = std::mem::take(&mut self.effects.builder.borrow_mut().current);
        // What was built for later actions does not exist yet.
        let built = std::mem::take(&mut self.effects.builder.borrow_mut().built);
        let result = emit();
        let mut builder = self.effects.builder.borrow_mut();
        builder.built = built;
        (result, std::mem::replace(&mut builder.current, later))
    }

    fn commit(&self) {
        self.effects.committed.set(true);
        self.effects.builder.borrow_mut().current.push(Action::Commit);
    }

    pub fn end_graph(&self) -> PyResult<()> {
        let segment = self.recorded(self.recorder.cut(self.py))?;
        let mut builder = self.effects.builder.borrow_mut();
        // The recorder may have ended some graphs by itself.
        builder.blocks.resize_with(segment, Vec::new);
        let block = std::mem::take(&mut builder.current);
        builder.blocks.push(block);
        // The program may change these before the next call, which must then be given new ones.
        builder.built.retain(|_, (value, _)| !self.is_container(value));
        Ok(())
    }

    /// An item of the tuple that the latest call between graphs returned.
    pub fn part_of(&self, result: Var, position: usize) -> Var {
        let mut builder = self.effects.builder.borrow_mut();
        let part = builder.new_var();
        builder
            .blocks
            .last_mut()
            .expect("a call came before")
            .push(Action::Let(part, Make::Item(result, position as u32)));
        part
    }

    pub fn placeholder(&self, var: Var) -> PyResult<Obj<'py>> {
        let placeholder = Bound::new(self.py, Placeholder(var))?.into_any();
        self.note_birth(&placeholder);
        Ok(placeholder)
    }

    /// Builds all that the effects need, and only then makes them, so that a failure leaves none half done.
    fn emit_effects(&self) -> PyResult<()> {
        if let Some(unfinished) = self.abandoned_generator().or_else(|| self.open_context_token()) {
            return Err(self.cannot_rebuild(&unfinished));
        }
        self.hold_locks()?;
        self.recheck_shared_state()?;
        self.open_ranges()?;
        if self.recorder.in_transform() {
            return Err(self.transform_escapes());
        }
        self.replay_containers()?;
        self.replay_modes();
        let effects = std::mem::take(&mut self.effects.journal.borrow_mut().effects);
        let mut calls = Vec::new();
        for effect in &effects {
            calls.push(match (self.prepare_call(self.build_callee(&effect.callee)?, &effect.args)?, &effect.callee) {
                (Make::Call { callee, args, keywords }, Callee::From { function, line, .. }) => {
                    Make::CallFrom { function: self.build(function)?, line: *line, callee, args, keywords }
                }
                (call, _) => call,
            });
        }
        self.fill_cells()?;
        if !calls.is_empty() {
            self.commit();
        }
        for call in calls {
            self.emit(call);
        }
        Ok(())
    }

    /// Builds what the ending hands on. That comes after the effects, since an iterator over one of the
    /// program's containers can be put back in its place only once that container is up to date.
    fn end_with(&self, build: impl FnOnce() -> PyResult<Ending>) -> PyResult<Ending> {
        self.emit_effects()?;
        self.effects.builder.borrow_mut().effects_are_made = true;
        let ending = build()?;
        self.fill_cells()?;
        Ok(ending)
    }

    pub fn end_with_return(&self, result: &Obj<'py>) -> PyResult<Ending> {
        self.end_with(|| self.build(result).map(Ending::Return))
    }

    pub fn end_with_resume(&self, rest_eagerly: bool) -> PyResult<Ending> {
        self.end_with(|| {
            let frames = self
                .stack
                .suspended
                .take()
                .iter()
                .rev()
                .map(|frame| self.live_frame(frame))
                .collect::<PyResult<_>>()?;
            let handling = self.stack.handling.take().map(|exception| self.build(&exception)).transpose()?;
            Ok(Ending::Resume { frames, handling, rest_eagerly })
        })
    }

    fn live_frame(&self, frame: &Frame<'py>) -> PyResult<LiveFrame> {
        let build = |value: Option<&Obj<'py>>| value.map(|value| self.build(value)).transpose();
        // A dead local may be the last reference to an object whose end the program can notice.
        let outlives = |value: &Obj<'py>| self.outside(value).is_some();
        let live = stoker_cpython::live_slots(&frame.code.decoded, frame.at);
        Ok(LiveFrame {
            function: self.build(&frame.function)?,
            at: frame.at,
            locals: frame
                .locals
                .iter()
                .zip(live)
                .map(|(value, live)| build(value.as_ref().filter(|value| live || outlives(value))))
                .collect::<PyResult<_>>()?,
            stack: frame.stack.iter().map(|value| build(value.as_ref())).collect::<PyResult<_>>()?,
        })
    }

    pub fn draft(&self, ending: Ending) -> Draft<'py> {
        let origins = self.reads.borrow().origins.iter().map(|(address, origin)| (*address, origin.path)).collect();
        Draft { builder: self.effects.builder.take(), ending, origins }
    }
}
