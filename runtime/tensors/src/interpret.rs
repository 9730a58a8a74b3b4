//! Runs a graph's forward node by node on ATen, with no schedule.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;
use rustc_hash::FxHashMap;
use stoker_executor::{Halt, aligned_copy};
use stoker_ir::Operator;
use stoker_ir::graph::{Aten, Graph, Node, Op, Value, View};
use stoker_ir::types::contiguous_strides;
use stoker_ir::{Bindings, Device, TensorType};
use stoker_torch::{Obj, Tensor, Torch};

use crate::aten::{Argument, Overload};
use crate::failure::Failure;
use crate::malformed;
use crate::views::{Layout, copy_into};

pub struct Interpreter<'a, 'py> {
    py: Python<'py>,
    torch: &'static Torch,
    graph: &'a Graph,
    objects: &'a [Obj<'py>],
    bindings: &'a mut Bindings,
    values: Vec<Option<Obj<'py>>>,
    operators: FxHashMap<Operator, Overload>,
}

impl<'a, 'py> Interpreter<'a, 'py> {
    pub fn new(
        py: Python<'py>,
        torch: &'static Torch,
        graph: &'a Graph,
        objects: &'a [Obj<'py>],
        bindings: &'a mut Bindings,
    ) -> Self {
        let values = vec![None; graph.types.len()];
        Interpreter { py, torch, graph, objects, bindings, values, operators: FxHashMap::default() }
    }

    /// Returns the graph's results, and writes to no input.
    pub fn run(&mut self, inputs: &[Obj<'py>]) -> PyResult<Vec<Obj<'py>>> {
        let graph = self.graph;
        for (value, input) in graph.inputs.iter().zip(inputs) {
            self.values[value.index()] = Some(input.clone());
        }
        graph.forward_nodes().iter().try_for_each(|node| self.evaluate(node))?;
        graph.results.iter().map(|result| self.value(*result)).collect()
    }

    fn evaluate(&mut self, node: &'a Node) -> PyResult<()> {
        for (result, tensor) in node.results.iter().zip(self.node(node).map_err(Failure::into_exception)?) {
            if let Some(result) = result {
                self.values[result.index()] = Some(tensor);
            }
        }
        Ok(())
    }

    fn value(&self, value: Value) -> PyResult<Obj<'py>> {
        self.values[value.index()].clone().ok_or_else(|| malformed("a value is used before it is made"))
    }

    fn layout(&self, ty: &TensorType) -> Layout {
        Layout::of(ty, &self.bindings.ints)
    }

    fn node(&mut self, node: &'a Node) -> Result<Vec<Obj<'py>>, Failure> {
        let (graph, operands) = (self.graph, node.operands());
        let result = || node.results[0].map(|value| graph.ty(value)).ok_or_else(|| malformed("a node has no result"));
        let made = match &node.op {
            Op::Aten(op) => return self.aten(op, node),
            Op::Attention(_) => return Err(malformed("a traced graph has a node that only the passes make").into()),
            Op::Assert(cond) if cond.eval(self.bindings) => return Ok(Vec::new()),
            Op::Assert(_) => return Err(Failure::Halt(Halt::Assert)),
            Op::View(view) => {
                let mut source = self.value(operands[0])?;
                if matches!(view, View::AsStrided { .. }) {
                    source = self.layout(graph.ty(operands[0])).conform(source)?;
                }
                self.view(&source, view, result()?, "reshape")?
            }
            Op::Update(views) => {
                let copy = self.layout(graph.ty(operands[0])).copy_of(&self.value(operands[0])?)?;
                let target =
                    views.iter().try_fold(copy.clone(), |base, (view, ty)| self.view(&base, view, ty, "view"))?;
                copy_into(&target, &self.value(operands[1])?)?;
                copy
            }
            Op::Constant(bytes) => self.constant(bytes, result()?)?,
        };
        Ok(vec![made])
    }

    fn constant(&self, bytes: &[u8], ty: &TensorType) -> Result<Obj<'py>, Failure> {
        let block = aligned_copy(bytes)?;
        let packed = self.layout(&TensorType { strides: contiguous_strides(&ty.sizes), ..ty.clone() });
        // SAFETY: the block holds every element, and outlives the tensor, which is only copied.
        let source = unsafe {
            Tensor::borrowing(self.torch, block.data(), ty.dtype, Device::Cpu, &packed.sizes, &packed.strides)
        };
        Ok(self.layout(ty).copy_of(&source.ok_or(Halt::OutOfMemory)?.to_python(self.py)?)?)
    }

    /// `reshape` names the method that changes sizes: `view` where the result must share memory.
    fn view(&self, source: &Obj<'py>, view: &View, ty: &TensorType, reshape: &str) -> PyResult<Obj<'py>> {
        let (py, layout, symbols) = (self.py, self.layout(ty), &self.bindings.ints);
        match view {
            View::Reshape => source.call_method1(reshape, (layout.sizes,)),
            View::Permute(dims) => source.call_method1(intern!(py, "permute"), (dims,)),
            View::Expand => source.call_method1(intern!(py, "expand"), (layout.sizes,)),
            View::Slice { dim, start, step } => {
                let (start, step) = (start.eval(symbols), step.eval(symbols));
                let end = start + layout.sizes[*dim] * step;
                self.torch.operator(py, Operator::Slice)?.call1((source, dim, start, end, step))
            }
            View::Select { dim, index } => source.call_method1(intern!(py, "select"), (dim, index.eval(symbols))),
            View::AsStrided { offset } => layout.view_of(source, offset.eval(symbols)),
        }
    }

    fn aten(&mut self, op: &'a Aten, node: &Node) -> Result<Vec<Obj<'py>>, Failure> {
        let py = self.py;
        if !self.operators.contains_key(&op.operator) {
            self.operators.insert(op.operator, Overload::find(py, self.torch, op.operator)?);
        }
        let (operator, mutated) = (&self.operators[&op.operator], &op.mutated);
        let mut args = Vec::new();
        for (position, arg) in node.args.iter().enumerate() {
            let mut tensor = |value: &Value| {
                let (found, traced) = (self.value(*value)?, self.layout(self.graph.ty(*value)));
                Ok(if mutated.contains(&position) { traced.copy_of(&found)? } else { traced.conform(found)? })
            };
            let arg = Argument::link(py, self.torch, arg, &mut |value| *value)?;
            args.push(arg.make(py, self.bindings, self.objects, &mut tensor)?);
        }
        let returned = operator.call(py, &args)?;
        let mut made = Vec::new();
        for written in mutated.iter().map(|position| &args[*position]).filter(|written| !written.is_none()) {
            match written.cast::<PyList>() {
                Ok(list) => made.extend(list),
                Err(_) => made.push(written.clone()),
            }
        }
        returned.bind(&op.binds, made.len(), self.bindings)?;
        made.extend(returned.tensors);
        Ok(made)
    }
}
