//! A graph's forward as a `torch.fx.GraphModule` of ATen operators, for a back end of the user's to run.
//!
//! The module takes the graph's tensors, its objects, and the numbers that no tensor's size gives. It returns the
//! graph's outputs, then the numbers that the graph binds. It makes the writes itself, and autograd can follow it.

mod numbers;
mod operators;
mod views;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::Bindings;
use stoker_ir::Operator;
use stoker_ir::graph::{Arg, Base, Effect, Graph, Node, Op, Output, Root, Value, ViewMaker, Write};
use stoker_torch::{Obj, Torch};

use self::numbers::Symbol;
use stoker_tensors::{Effects, Failure, RunError, malformed, undo};

struct Module {
    module: Py<PyAny>,
    takes: Vec<Symbol>,
    binds: Vec<Symbol>,
    effects: Effects,
}

/// One graph's module, which is made at its first use.
pub struct Export(PyOnceLock<Module>);

impl Default for Export {
    fn default() -> Export {
        Export(PyOnceLock::new())
    }
}

impl Export {
    /// Runs the graph by the callable that `backend(module, arguments)` gives, and returns its outputs.
    #[cold]
    pub fn run<'py>(
        &self,
        graph: &Graph,
        backend: &Obj<'py>,
        inputs: &[Obj<'py>],
        objects: &[Obj<'py>],
        bindings: &mut Bindings,
        committed: &mut bool,
    ) -> Result<Vec<Obj<'py>>, RunError> {
        let (py, torch) = (backend.py(), Torch::get(backend.py()).map_err(PyErr::from)?);
        let built = self.0.get_or_try_init(py, || Builder::new(py, torch, graph)?.build(objects.len()));
        let built = built.map_err(|error| RunError::Fault(format!("no FX graph could be made: {error}")))?;
        let numbers = built.takes.iter().map(|symbol| symbol.get(py, bindings)).collect::<PyResult<Vec<_>>>()?;
        let arguments = PyTuple::new(py, [inputs, objects, &numbers].concat())?;

        // The graph already holds the casts of autocast and the work of overrides.
        let _mode = torch.with_grad(graph.backward.is_some());
        let callable = backend.call1((&built.module, &arguments))?;
        let random = built.effects.random_state(py, objects)?;
        *committed |= built.effects.are_lasting;
        let returned = match callable.call1(arguments) {
            Ok(returned) => returned,
            Err(error) if !*committed && has_checks(graph) => return Err(undo(py, Failure::Python(error), &random)),
            Err(error) => return Err(error.into()),
        };
        *committed |= !graph.writes.is_empty();

        let count = graph.outputs.len() + built.binds.len();
        let is_sequence = returned.is_instance_of::<PyTuple>() || returned.is_instance_of::<pyo3::types::PyList>();
        let outputs = is_sequence.then(|| returned.extract::<Vec<Obj<'py>>>()).transpose()?;
        let mut outputs = outputs.filter(|outputs| outputs.len() == count).ok_or_else(|| {
            pyo3::exceptions::PyTypeError::new_err(format!(
                "what the backend made must return a tuple of {count}, as the graph that it was given does"
            ))
        })?;
        for (symbol, number) in built.binds.iter().zip(outputs.split_off(graph.outputs.len())) {
            symbol.set(&number, bindings)?;
        }
        // The module took its views in another way, and perhaps in another mode, than the caller's code.
        for (made, output) in outputs.iter().zip(&graph.outputs) {
            match output {
                Output::Alias { maker, .. } => stoker_torch::set_view_maker(made, *maker)?,
                Output::Is(Base::Result(_)) => stoker_torch::set_view_maker(made, ViewMaker::Ordinary)?,
                Output::Is(Base::Input(_)) => {}
            }
        }
        Ok(outputs)
    }
}

/// Whether a failure may stand for an exception of the user's, which only eager can raise.
fn has_checks(graph: &Graph) -> bool {
    let checks = |op: &Op| matches!(op, Op::Assert(_)) || matches!(op, Op::Aten(op) if op.effect == Effect::Checks);
    graph.forward_nodes().iter().any(|node| checks(&node.op))
}

struct Builder<'a, 'py> {
    py: Python<'py>,
    torch: &'static Torch,
    graph: &'a Graph,
    fx: Obj<'py>,
    /// Stands after the last placeholder until the module is made.
    end_of_inputs: Obj<'py>,
    constants: Bound<'py, PyDict>,
    inputs: Vec<Obj<'py>>,
    objects: Vec<Obj<'py>>,
    values: FxHashMap<Value, Obj<'py>>,
    /// For each view, the value whose memory it lies in.
    owners: FxHashMap<Value, Value>,
    /// Values in memory that a result may not have.
    taken: FxHashSet<Value>,
    /// The operands of the current node through which eager let no gradient flow.
    untracked: Vec<Value>,
    symbols: FxHashMap<Symbol, Obj<'py>>,
    takes: Vec<Symbol>,
    binds: Vec<Symbol>,
}

impl<'a, 'py> Builder<'a, 'py> {
    fn new(py: Python<'py>, torch: &'static Torch, graph: &'a Graph) -> PyResult<Self> {
        let fx = py.import("torch.fx")?.call_method0("Graph")?;
        Ok(Builder {
            py,
            torch,
            graph,
            end_of_inputs: fx.call_method1("placeholder", ("end",))?,
            fx,
            constants: PyDict::new(py),
            inputs: Vec::new(),
            objects: Vec::new(),
            values: FxHashMap::default(),
            owners: FxHashMap::default(),
            taken: graph.inputs.iter().copied().collect(),
            untracked: Vec::new(),
            symbols: FxHashMap::default(),
            takes: Vec::new(),
            binds: Vec::new(),
        })
    }

    fn build(mut self, objects: usize) -> PyResult<Module> {
        let (py, graph) = (self.py, self.graph);
        let named = |this: &Self, stem: &str, count: usize| -> PyResult<Vec<_>> {
            (0..count).map(|position| this.placeholder(&format!("{stem}_{position}"))).collect()
        };
        (self.inputs, self.objects) = (named(&self, "arg", graph.inputs.len())?, named(&self, "object", objects)?);
        self.values.extend(graph.inputs.iter().copied().zip(self.inputs.clone()));
        // The backward, and the other writes, may need what an input held before.
        for value in graph.writes.iter().map(|write| graph.inputs[write.input()]) {
            let copy = self.copy_of(value)?;
            self.values.insert(value, copy);
        }

        let mut untracked = graph.untracked.iter().peekable();
        for (position, node) in graph.forward_nodes().iter().enumerate() {
            self.untracked =
                std::iter::from_fn(|| untracked.next_if(|(at, _)| *at <= position)).map(|(_, value)| *value).collect();
            let made = self.node(node)?;
            self.values.extend(node.results.iter().zip(made).filter_map(|(value, made)| Some(((*value)?, made))));
            self.untracked.clear();
            for write in graph.unseen_writes_at(position) {
                let heir = self.copy_of(write.before)?;
                self.aten(Operator::CopyInPlace, (self.detach(&heir)?, self.detach(&self.value(write.after)?)?))?;
                self.values.insert(write.after, heir);
            }
        }

        let results = (0..graph.results.len()).map(|position| self.result(position)).collect::<PyResult<Vec<_>>>()?;
        for write in &graph.writes {
            let (target, source) = match *write {
                Write::Direct { input, value, .. } => {
                    (self.detach(&self.inputs[input])?, self.detach(&self.value(value)?)?)
                }
                Write::Tracked { input, result } => (self.inputs[input].clone(), results[result].clone()),
            };
            self.aten(Operator::CopyInPlace, (target, source))?;
        }
        let mut outputs = Vec::new();
        for output in &graph.outputs {
            outputs.push(self.output(output, &results, &outputs)?);
        }
        outputs.extend(self.binds.iter().map(|symbol| self.symbols[symbol].clone()));
        self.fx.call_method1("output", (PyTuple::new(py, outputs)?,))?;
        self.fx.call_method1("erase_node", (&self.end_of_inputs,))?;
        let module = py.import("torch.fx")?.call_method1("GraphModule", (&self.constants, &self.fx))?;
        Ok(Module { effects: Effects::of(graph), module: module.unbind(), takes: self.takes, binds: self.binds })
    }

    fn node(&mut self, node: &Node) -> PyResult<Vec<Obj<'py>>> {
        let graph = self.graph;
        let result = || node.results[0].ok_or_else(|| malformed("a node has no result"));
        let made = match (&node.op, node.args.as_slice()) {
            (Op::Attention(_), _) => return Err(malformed("a traced graph has a node that only the passes make")),
            (Op::Aten(op), _) => return self.operator(op, node),
            (Op::Assert(cond), _) => {
                let holds = self.condition(cond)?;
                self.aten(Operator::AssertScalar, (holds, cond.to_string()))?;
                return Ok(Vec::new());
            }
            (Op::View(view), &[Arg::Tensor(source)]) => {
                self.owners.insert(result()?, self.owner(source));
                self.view(self.value(source)?, graph.ty(source), view, graph.ty(result()?), Operator::Reshape)?
            }
            (Op::Update(views), &[Arg::Tensor(base), Arg::Tensor(source)]) => {
                let copy = self.copy_of(base)?;
                let (mut target, mut from) = (copy.clone(), graph.ty(base));
                for (view, ty) in views {
                    (target, from) = (self.view(target, from, view, ty, Operator::ViewAs)?, ty);
                }
                self.aten(Operator::CopyInPlace, (target, self.value(source)?))?;
                copy
            }
            (Op::Constant(bytes), _) => {
                self.taken.insert(result()?);
                self.constant(bytes, graph.ty(result()?))?
            }
            (Op::View(_) | Op::Update(_), _) => return Err(malformed("a view has other arguments than tensors")),
        };
        Ok(vec![made])
    }

    fn owner(&self, value: Value) -> Value {
        self.owners.get(&value).copied().unwrap_or(value)
    }

    fn result(&mut self, position: usize) -> PyResult<Obj<'py>> {
        let value = self.graph.results[position];
        let own = if self.taken.insert(self.owner(value)) { self.value(value)? } else { self.copy_of(value)? };
        let is_inert = self.graph.backward.as_ref().is_some_and(|backward| !backward.has_history(position));
        if is_inert { self.detach(&own) } else { Ok(own) }
    }

    fn output(&mut self, output: &Output, results: &[Obj<'py>], earlier: &[Obj<'py>]) -> PyResult<Obj<'py>> {
        let graph = self.graph;
        let (Output::Is(base) | Output::Alias { base, .. }) = output;
        let (node, value) = match *base {
            Base::Input(position) => (self.inputs[position].clone(), graph.inputs[position]),
            Base::Result(position) => (results[position].clone(), graph.results[position]),
        };
        match output {
            Output::Is(_) => Ok(node),
            Output::Alias { ty, offset, root: Root::Output(position), .. } => {
                let Output::Alias { ty: from, .. } = &graph.outputs[*position] else {
                    return Err(malformed("a detached output is no alias"));
                };
                self.strided(earlier[*position].clone(), from, ty, offset)
            }
            Output::Alias { ty, offset, tracked, root, .. } => {
                let is_attached = *root == Root::Shared && (*tracked || graph.backward.is_none());
                let base = if is_attached { node } else { self.detach(&node)? };
                let view = self.strided(base, graph.ty(value), ty, offset)?;
                if *root == Root::Itself { self.detach(&view) } else { Ok(view) }
            }
        }
    }

    fn value(&self, value: Value) -> PyResult<Obj<'py>> {
        let node = self.values.get(&value).ok_or_else(|| malformed("a value is used before it is made"))?;
        if self.untracked.contains(&value) { self.detach(node) } else { Ok(node.clone()) }
    }

    fn detach(&self, node: &Obj<'py>) -> PyResult<Obj<'py>> {
        self.aten(Operator::Detach, (node,))
    }

    fn placeholder(&self, name: &str) -> PyResult<Obj<'py>> {
        let node = self.fx.call_method1("placeholder", (name,))?;
        self.end_of_inputs.call_method1("prepend", (&node,))?;
        Ok(node)
    }

    /// `args` is a tuple.
    fn call(&self, target: Obj<'py>, args: impl IntoPyObject<'py>) -> PyResult<Obj<'py>> {
        self.fx.call_method1("call_function", (target, args.into_bound_py_any(self.py)?))
    }

    fn aten(&self, operator: Operator, args: impl IntoPyObject<'py>) -> PyResult<Obj<'py>> {
        self.call(self.torch.operator(self.py, operator)?, args)
    }

    fn python(&self, module: &str, name: &str, args: impl IntoPyObject<'py>) -> PyResult<Obj<'py>> {
        self.call(self.py.import(module)?.getattr(name)?, args)
    }
}
