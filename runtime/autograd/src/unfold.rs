//! Makes a part's nodes again, so that eager's own formulas give its gradients.
//!
//! This serves what a compiled backward cannot: `create_graph=True`, batched gradients and tensor subclasses. Each
//! member's call is made again with autograd on, but nothing is computed. What eager's node saves is given to it from
//! the part's saved tensors, and every other tensor is left empty.

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyTuple};
use rustc_hash::FxHashMap;
use stoker_ir::Bindings;
use stoker_ir::graph::{Arg, Value};
use stoker_ir::history::{Callee, Member, Slot, Source, Within};
use stoker_torch::{History, Obj};

use crate::node::{End, Node, Twin};
use crate::{PartOf, autograd, token};
use stoker_tensors::Failure;
use stoker_tensors::Interpreter;
use stoker_tensors::aten::{Argument, Overload};
use stoker_tensors::views::{Layout, copy_into, detach, tensor};

/// A member's call, with its constant parts already made.
struct Linked {
    /// With its overload, which is what a dispatch mode is given.
    operator: Option<(Overload, Py<PyAny>)>,
    args: Vec<Argument<Slot>>,
    returns: Vec<Argument<Slot>>,
}

/// By member. Most parts never need them.
pub struct Calls(PyOnceLock<Vec<Linked>>);

impl Default for Calls {
    fn default() -> Calls {
        Calls(PyOnceLock::new())
    }
}

fn calls<'a>(py: Python<'_>, of: PartOf<'a>) -> PyResult<&'a [Linked]> {
    let torch = of.executable.torch;
    let arguments = |args: &[Arg<Slot>]| -> PyResult<Vec<_>> {
        args.iter().map(|arg| Argument::link(py, torch, arg, &mut Slot::clone)).collect()
    };
    let link = |member: &Member| {
        let operator = match &member.callee {
            Callee::Operator { operator, .. } | Callee::InPlace { operator, .. } | Callee::View(operator) => {
                Some((Overload::find(py, torch, *operator)?, torch.operator(py, operator)?.unbind()))
            }
            Callee::Function(_) | Callee::OnSubclass => None,
        };
        Ok(Linked { operator, args: arguments(&member.args)?, returns: arguments(&member.returns)? })
    };
    of.linked.calls.0.get_or_try_init(py, || of.part.members.iter().map(link).collect()).map(Vec::as_slice)
}

/// The outlets of a part of [`stoker_ir::history::Kind::View`].
pub fn take_view<'py>(of: PartOf<'_>, base: &Obj<'py>, bindings: &Bindings) -> PyResult<Vec<Obj<'py>>> {
    let (py, Linked { operator, args, .. }) = (base.py(), &calls(base.py(), of)?[0]);
    let args = args.iter().map(|arg| arg.make(py, bindings, &[], &mut |_| Ok(base.clone())));
    let args = args.collect::<Result<Vec<_>, _>>().map_err(Failure::into_exception)?;
    let views = operator.as_ref().expect("a view is an operator").0.call(py, &args)?.tensors;
    Ok(of.part.outlets.iter().map(|outlet| views[outlet.returned].clone()).collect())
}

/// The dispatch mode that answers for one operator, below autograd.
#[pyclass(frozen, module = "stoker")]
struct Answer {
    overload: Py<PyAny>,
    returned: Py<PyAny>,
    /// What is returned goes into the first argument, unless it is `None`.
    is_in_place: bool,
}

#[pymethods]
impl Answer {
    #[pyo3(signature = (operator, _types, args, kwargs = None))]
    fn __torch_dispatch__<'py>(
        &self,
        operator: &Obj<'py>,
        _types: &Obj<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Obj<'py>> {
        let returned = self.returned.bind(operator.py());
        if !operator.is(&self.overload) {
            return operator.call(args, kwargs);
        }
        if !self.is_in_place {
            return Ok(returned.clone());
        }
        let target = args.get_item(0)?;
        if returned.is_none() {
            return Ok(target);
        }
        let (old, new) = (tensor(&target)?, tensor(returned)?);
        // The node is to save the caller's own memory, in which it sees a later write through `.data`.
        if (old.sizes(), old.strides(), old.storage_offset()) == (new.sizes(), new.strides(), new.storage_offset()) {
            target.setattr(intern!(target.py(), "data"), returned)?;
        } else {
            copy_into(&target, returned)?;
        }
        Ok(target)
    }
}

pub struct Unfolding<'a, 'py> {
    pub py: Python<'py>,
    pub of: PartOf<'a>,
    pub objects: &'a [Obj<'py>],
    pub bindings: &'a Bindings,
    pub ends: &'a [End],
    /// By member, the tensors that it watches. Empty unless a second derivative may follow.
    pub watched: &'a [Vec<Option<Obj<'py>>>],
    /// Stand-ins with the history of those of the root's results that are not among the saved tensors.
    pub hollow: &'a [Obj<'py>],
    /// The view through which the root wrote, if the caller still has it.
    pub view: Option<Obj<'py>>,
}

type Contents<'py> = FxHashMap<(Value, Option<usize>), Obj<'py>>;

/// The nodes that have been made so far.
struct Rebuilt<'a, 'py> {
    unfolding: &'a Unfolding<'a, 'py>,
    /// What the member that is being made had saved, by the value and the watch of its slot.
    contents: Contents<'py>,
    /// By edge: a tensor with a node of its own, at which the unfolding's backward stops short of the caller's hooks.
    stops: Vec<Option<(Obj<'py>, History)>>,
    /// By member, and by the tensors that it returns.
    histories: Vec<Vec<History>>,
    /// The operand that leads to the detour, with its history before that.
    forked: Option<(Obj<'py>, History)>,
    /// Each member that holds something, with what takes a hook for when its twin runs, and [`Twin::is_hidden`].
    holders: Vec<(usize, Obj<'py>, bool)>,
}

impl<'py> Unfolding<'_, 'py> {
    /// By edge. `saved` is empty if all has been freed that members had saved, and `tangents` goes by outlet.
    /// Under `create_graph=True`, `graph_for` is the node that this stands in for.
    pub fn gradients(
        &self,
        saved: &[Obj<'py>],
        tangents: &[Option<Obj<'py>>],
        wanted: Option<&[bool]>,
        graph_for: Option<&Bound<'py, Node>>,
    ) -> PyResult<Vec<Option<Obj<'py>>>> {
        let (py, part, torch) = (self.py, self.of.part, self.of.executable.torch);
        if !part.can_unfold() {
            return Err(PyRuntimeError::new_err(
                "a compiled graph that works on DTensors or jagged tensors has only its plain first derivative. For \
                 create_graph=True or batched gradients, run that call under torch.compiler.set_stance(\"force_eager\")",
            ));
        }
        let (tracked, create_graph, skin) = (torch.pristine(), graph_for.is_some(), autograd(py)?.skin.bind(py));
        let detour = if create_graph { self.detour(saved)? } else { None };
        let rerun = graph_for.filter(|_| !self.of.lowered.reruns.is_empty());
        let rerun = rerun.map(|node| skin.call_method1("Rerun", (node, saved, self.watched))).transpose()?;
        let mut rebuilt = self.rebuild(saved, create_graph, detour.as_ref(), rerun.as_ref())?;
        let holders = std::mem::take(&mut rebuilt.holders);
        let root = &rebuilt.histories[part.members.len() - 1];
        let roots = part.outlets.iter().map(|outlet| {
            torch.with_history(&token(py, torch, &outlet.ty, &self.bindings.ints)?, &root[outlet.returned])
        });
        let roots = roots.collect::<PyResult<Vec<_>>>()?;
        let chosen = |(edge, stop): (usize, &Option<(Obj<'py>, History)>)| {
            stop.as_ref().filter(|_| wanted.is_none_or(|wanted| wanted[edge])).map(|(stop, _)| stop.clone())
        };
        let stops: Vec<_> = rebuilt.stops.iter().enumerate().map(chosen).collect();
        // In older releases of torch, the Python object of a function's node does not keep that node alive.
        let _nodes = create_graph.then(|| std::mem::take(&mut rebuilt.histories));
        drop((rebuilt, tracked));
        let arguments = (roots, tangents.to_vec(), stops, create_graph, detour);
        let gradients = skin.call_method1(intern!(py, "differentiate"), arguments)?;
        rerun.iter().try_for_each(|rerun| rerun.call_method0("expire").map(drop))?;
        if let Some(node) = graph_for {
            for (member, holder, is_hidden) in holders {
                let twin = Twin { node: node.clone().unbind(), member, is_hidden };
                holder.call_method1(intern!(py, "register_prehook"), (twin,))?;
            }
        }
        gradients.extract()
    }

    /// Hands `rerun` what the members under checkpoints would save by now.
    pub fn save_again(&self, saved: &[Obj<'py>], rerun: &Obj<'py>) -> PyResult<()> {
        let _tracked = self.of.executable.torch.pristine();
        self.rebuild(saved, true, None, Some(rerun)).map(drop)
    }

    /// If the twins are lasting, those under checkpoints leave what they save to `rerun`.
    fn rebuild(
        &self,
        saved: &[Obj<'py>],
        are_lasting: bool,
        detour: Option<&Obj<'py>>,
        rerun: Option<&Obj<'py>>,
    ) -> PyResult<Rebuilt<'_, 'py>> {
        let (py, part, torch) = (self.py, self.of.part, self.of.executable.torch);
        let stops = std::iter::repeat_with(|| None).take(part.edges.len()).collect();
        let (contents, histories, holders) = Default::default();
        let mut rebuilt = Rebuilt { unfolding: self, contents, stops, histories, forked: None, holders };
        let members = part.members.iter().zip(calls(py, self.of)?).zip(self.restore(saved)?);
        for (position, ((member, linked), contents)) in members.enumerate() {
            let detour = detour.filter(|_| position + 1 == part.members.len());
            let rerun = rerun.filter(|_| member.checkpoint.is_some());
            // The node of a write through a view hides the operator's own, which a second derivative can reach directly.
            let is_hidden = are_lasting && matches!(member.callee, Callee::InPlace { within: Some(_), .. });
            let hooks =
                (is_hidden || rerun.is_some()).then(|| autograd(py)?.skin.bind(py).call_method1("Saving", (rerun,)));
            let hooks = hooks.transpose()?;

            rebuilt.contents = contents;
            hooks.iter().try_for_each(|hooks| hooks.call_method0("start").map(drop))?;
            let results = rebuilt.call(member, linked, detour);
            hooks.iter().try_for_each(|hooks| hooks.call_method0("stop").map(drop))?;
            let results = results.map_err(Failure::into_exception)?;

            // Only the node's edge is to take the detour, and not the operand if the node has saved it.
            if let Some((operand, history)) = rebuilt.forked.take().filter(|(operand, _)| !results[0].is(operand)) {
                torch.set_history(&operand, &history);
            }
            if are_lasting && member.holds && detour.is_none() {
                let made = results.iter().find(|result| tensor(result).is_ok_and(|found| found.requires_grad()));
                let twin = made.map(|made| made.getattr(intern!(py, "grad_fn"))).transpose()?;
                rebuilt.holders.extend(twin.map(|twin| (position, twin, false)));
                rebuilt.holders.extend(hooks.filter(|_| is_hidden).map(|hooks| (position, hooks, true)));
            }
            rebuilt.histories.push(results.iter().map(|result| torch.history_of(result)).collect::<PyResult<_>>()?);
        }
        Ok(rebuilt)
    }

    /// By member, what eager's node saved.
    fn restore(&self, saved: &[Obj<'py>]) -> PyResult<Vec<Contents<'py>>> {
        let (lowered, members, torch) = (self.of.lowered, &self.of.part.members, self.of.executable.torch);
        let mut all = vec![Contents::default(); members.len()];
        if saved.len() < lowered.restore.inputs.len() {
            return Ok(all);
        }
        let (_untracked, mut bindings) = (torch.with_grad(false), self.bindings.clone());
        let mut run = |graph, inputs: Vec<Obj<'py>>, names: &[Value]| {
            let results = Interpreter::new(self.py, torch, graph, self.objects, &mut bindings).run(&inputs)?;
            PyResult::Ok(names.iter().copied().zip(results).collect::<FxHashMap<_, _>>())
        };
        let restored = run(&lowered.restore, saved.iter().map(detach).collect::<PyResult<_>>()?, &lowered.restored)?;
        let taken = |names: &[Value]| names.iter().map(|value| restored[value].clone()).collect();
        let reruns = lowered
            .reruns
            .iter()
            .map(|it| run(&it.graph, taken(&it.takes), &it.gives))
            .collect::<PyResult<Vec<_>>>()?;
        for (position, (member, contents)) in members.iter().zip(&mut all).enumerate() {
            let fresh = lowered.reruns.iter().position(|it| it.members.contains(&position)).map(|it| &reruns[it]);
            for (value, watch) in member.slots().into_iter().filter_map(|slot| Some((slot.saved?, slot.watch))) {
                let found = fresh.and_then(|fresh| fresh.get(&value)).unwrap_or_else(|| &restored[&value]);
                contents.insert((value, watch), self.counted(found, position, watch)?);
            }
        }
        Ok(all)
    }

    /// What a member saved, with the count of writes that a second derivative's nodes would check in eager.
    fn counted(&self, contents: &Obj<'py>, member: usize, watch: Option<usize>) -> PyResult<Obj<'py>> {
        let Some(watched) = self.watched.get(member) else { return Ok(contents.clone()) };
        match watch.map(|watch| &watched[watch]) {
            Some(Some(original)) => {
                autograd(self.py)?.skin.bind(self.py).call_method1("standing_for", (contents, original))
            }
            None if self.of.part.members[member].checkpoint.is_none() => contents.getattr(intern!(self.py, "data")),
            _ => Ok(contents.clone()),
        }
    }

    /// Set if the root saved results that the caller has. A second derivative must reach them, and their hooks.
    fn detour(&self, saved: &[Obj<'py>]) -> PyResult<Option<Obj<'py>>> {
        let shown = self.of.part.saved_results().into_iter().map(|result| {
            let own = self.of.linked.keeping.own_result(result?, saved, self.hollow)?;
            tensor(own).is_ok_and(|found| found.requires_grad()).then_some(own)
        });
        let shown: Vec<Option<&Obj<'py>>> = shown.collect();
        let make = || {
            // The view itself would get a new node while the twin's write sets their version back.
            let torch = self.of.executable.torch;
            let view = self.view.as_ref().map(|view| torch.with_history(view, &torch.history_of(view)?)).transpose()?;
            autograd(self.py)?.skin.bind(self.py).call_method1("Detour", (&shown, view))
        };
        shown.iter().any(Option::is_some).then(make).transpose()
    }
}

impl<'py> Rebuilt<'_, 'py> {
    fn layout(&self, slot: &Slot) -> Layout {
        Layout::of(&slot.ty, &self.unfolding.bindings.ints)
    }

    fn saved(&self, slot: &Slot) -> Option<&Obj<'py>> {
        self.contents.get(&(slot.saved?, slot.watch))
    }

    /// A tensor with no history. `is_written` ones get memory of their own.
    fn contents(&self, slot: &Slot, is_written: bool) -> PyResult<Obj<'py>> {
        let layout = self.layout(slot);
        match self.saved(slot) {
            Some(saved) if is_written => layout.copy_of(saved),
            Some(saved) => detach(&layout.conform_exactly(saved.clone())?),
            None => layout.empty(self.unfolding.py),
        }
    }

    fn with_history(&mut self, contents: Obj<'py>, slot: &Slot) -> PyResult<Obj<'py>> {
        let (py, torch) = (self.unfolding.py, self.unfolding.of.executable.torch);
        let history = match slot.source {
            None => return Ok(contents),
            Some(Source::Member { member, result }) => &self.histories[member][result],
            Some(Source::Edge(edge)) => {
                if self.stops[edge].is_none() {
                    let stop = match &self.unfolding.ends[edge] {
                        End::Leaf(leaf) => torch.with_history(&contents, &torch.history_of(leaf.bind(py))?)?,
                        End::Inner(history) => torch.with_history(&contents, history)?,
                    };
                    let history = torch.history_of(&stop.get_item(py.Ellipsis())?)?;
                    let stop =
                        torch.with_history(&token(py, torch, &slot.ty, &self.unfolding.bindings.ints)?, &history)?;
                    self.stops[edge] = Some((stop, history));
                }
                &self.stops[edge].as_ref().expect("it has just been made").1
            }
        };
        torch.with_history(&contents, history)
    }

    /// The first operand that has a history takes the `detour`.
    fn operand(&mut self, contents: Obj<'py>, slot: &Slot, detour: &mut Option<&Obj<'py>>) -> PyResult<Obj<'py>> {
        let operand = self.with_history(contents, slot)?;
        match detour.take_if(|_| slot.source.is_some()) {
            Some(detour) => {
                let forked = detour.call_method1("around", (&operand,))?;
                self.forked = Some((forked.clone(), self.unfolding.of.executable.torch.history_of(&operand)?));
                Ok(forked)
            }
            None => Ok(operand),
        }
    }

    /// What `member` is about to write, as the tensor whose version its saved result is checked against.
    fn target_of(&self, member: &Member, contents: Obj<'py>) -> PyResult<Obj<'py>> {
        let (py, [Arg::Tensor(result)]) = (self.unfolding.py, &member.returns[..]) else { return Ok(contents) };
        match self.saved(result) {
            Some(result) => autograd(py)?.skin.bind(py).call_method1("becoming", (contents, result)),
            None => Ok(contents),
        }
    }

    /// The base, and the view of it that is to be written.
    fn written_view(
        &mut self,
        member: &Member,
        within: &Within,
        view: &Slot,
        detour: &mut Option<&Obj<'py>>,
    ) -> PyResult<(Obj<'py>, Obj<'py>)> {
        let (layout, offset) = (self.layout(view), within.offset.eval(&self.unfolding.bindings.ints));
        let base = self.layout(&within.base).empty(self.unfolding.py)?;
        if let Some(saved) = self.saved(view) {
            copy_into(&layout.view_of(&base, offset)?, saved)?;
        }
        let base = self.operand(self.target_of(member, base)?, &within.base, detour)?;
        Ok((base.clone(), layout.view_of(&base, offset)?))
    }

    /// Gives the tensors that have the new node, by their position among those that the member returns.
    fn call(
        &mut self,
        member: &Member,
        linked: &Linked,
        mut detour: Option<&Obj<'py>>,
    ) -> Result<Vec<Obj<'py>>, Failure> {
        let Unfolding { py, bindings, objects, of, .. } = *self.unfolding;
        let (mut args, mut base) = (Vec::new(), None);
        for (position, arg) in linked.args.iter().enumerate() {
            if let Argument::Object(object) = arg {
                args.push(py.import("stoker._subclasses")?.call_method1("derive", (&objects[*object],))?);
                continue;
            }
            args.push(arg.make(py, bindings, objects, &mut |slot| {
                let contents = match &member.callee {
                    Callee::InPlace { within: Some(within), .. } if position == 0 => {
                        let told = detour;
                        let (whole, view) = self.written_view(member, within, slot, &mut detour)?;
                        told.iter().try_for_each(|detour| detour.setattr(intern!(py, "written"), &view))?;
                        base = Some(whole);
                        return Ok(view);
                    }
                    Callee::InPlace { .. } if position == 0 => self.target_of(member, self.contents(slot, true)?)?,
                    Callee::Operator { mutated, .. } => self.contents(slot, mutated.contains(&position))?,
                    _ => self.contents(slot, false)?,
                };
                Ok(self.operand(contents, slot, &mut detour)?)
            })?);
        }
        let returns = || {
            let made = linked
                .returns
                .iter()
                .map(|it| it.make(py, bindings, objects, &mut |slot| Ok(self.contents(slot, false)?)));
            made.collect::<Result<Vec<_>, _>>()
        };
        let Some((operator, overload)) = &linked.operator else {
            let Callee::Function(object) = member.callee else { unreachable!("any other member has an operator") };
            let arguments = (&objects[object as usize], PyList::new(py, args)?, PyList::new(py, returns()?)?);
            return Ok(py.import("stoker._functions")?.call_method1("attach_again", arguments)?.extract()?);
        };
        let returned = match (&member.callee, &member.returns[..]) {
            (Callee::View(_) | Callee::InPlace { restrides: true, .. }, _) => None,
            (Callee::InPlace { .. }, [Arg::Tensor(result)]) => {
                Some(self.saved(result).map_or_else(|| py.None(), |it| it.clone().unbind()))
            }
            (_, [_]) => Some(returns()?.remove(0).unbind()),
            _ => Some(PyTuple::new(py, returns()?)?.into_any().unbind()),
        };
        let is_in_place = matches!(member.callee, Callee::InPlace { .. });
        let mut made = match returned {
            None => operator.call(py, &args)?.tensors,
            Some(returned) => {
                let answer = Bound::new(py, Answer { overload: overload.clone_ref(py), returned, is_in_place })?;
                of.executable.torch.under_mode(&answer, || operator.call(py, &args))??.tensors
            }
        };
        made.retain(|result| !result.is_none());
        Ok(if is_in_place { vec![base.unwrap_or_else(|| args.remove(0))] } else { made })
    }
}
