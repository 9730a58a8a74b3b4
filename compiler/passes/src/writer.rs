//! Adds nodes to a graph, with the types that follow from their operands.

use stoker_ir::graph::{Arg, Node, Op, Value, View};
use stoker_ir::types::contiguous_strides;
use stoker_ir::{DType, Device, Size, TensorType};

pub struct Writer<'a> {
    pub types: &'a mut Vec<TensorType>,
    pub nodes: Vec<Node>,
}

fn broadcast(types: &[&TensorType]) -> Vec<Size> {
    let rank = types.iter().map(|ty| ty.sizes.len()).max().unwrap_or(0);
    let size = |back| types.iter().filter_map(|ty| ty.sizes.iter().nth_back(back)).find(|size| **size != Size::ONE);
    (0..rank).rev().map(|back| size(back).cloned().unwrap_or(Size::ONE)).collect()
}

impl Writer<'_> {
    pub fn ty(&self, value: Value) -> TensorType {
        self.types[value.index()].clone()
    }

    pub fn add_value(&mut self, ty: TensorType) -> Value {
        self.types.push(ty);
        Value::new(self.types.len() - 1)
    }

    pub fn push(&mut self, op: Op, args: Vec<Arg<Value>>, ty: TensorType) -> Value {
        let value = self.add_value(ty);
        self.nodes.push(Node { op, args, results: vec![Some(value)] });
        value
    }

    pub fn elementwise(&mut self, op: Op, args: Vec<Arg<Value>>, dtype: DType) -> Value {
        let mut operands = Vec::new();
        args.iter().for_each(|arg| arg.visit_tensors(&mut |value| operands.push(&self.types[value.index()])));
        let ty = TensorType::contiguous(dtype, Device::Cpu, broadcast(&operands));
        self.push(op, args, ty)
    }

    pub fn view(&mut self, source: Value, view: View, sizes: Vec<Size>, strides: Vec<Size>) -> Value {
        let ty = TensorType { sizes, strides, ..self.ty(source) };
        self.push(Op::View(view), vec![Arg::Tensor(source)], ty)
    }

    pub fn reshape(&mut self, source: Value, sizes: &[Size]) -> Value {
        let is_same = self.ty(source).sizes == sizes;
        if is_same { source } else { self.view(source, View::Reshape, sizes.to_vec(), contiguous_strides(sizes)) }
    }

    pub fn permute(&mut self, source: Value, dims: Vec<usize>) -> Value {
        let ty = self.ty(source);
        let [sizes, strides] = [ty.sizes, ty.strides].map(|old| dims.iter().map(|dim| old[*dim].clone()).collect());
        if dims.is_sorted() { source } else { self.view(source, View::Permute(dims), sizes, strides) }
    }

    pub fn expand(&mut self, source: Value, sizes: &[Size]) -> Value {
        let ty = self.ty(source);
        let own = ty.sizes.iter().zip(&ty.strides);
        let own = own.map(|(size, stride)| if *size == Size::ONE { Size::ZERO } else { stride.clone() });
        let strides = std::iter::repeat_n(Size::ZERO, sizes.len() - ty.sizes.len()).chain(own).collect();
        if ty.sizes == sizes { source } else { self.view(source, View::Expand, sizes.to_vec(), strides) }
    }
}
