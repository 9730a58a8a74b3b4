//! Follows the scores through views, by giving them imaginary memory.

use stoker_ir::graph::{Node, Op, Value, View};
use stoker_ir::types::contiguous_strides;
use stoker_ir::{Size, TensorType};

use crate::prim::{Builder, Kind, Tensor, dim_order, same_layout};
use crate::survey::{Survey, swapping_last};

/// A window on the whole of some imaginary memory.
#[derive(Clone, Copy)]
pub struct Place<'b>(Tensor<'b>);

impl PartialEq for Place<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.sizes() == other.sizes() && same_layout(&self.sizes(), &self.strides(), &other.strides())
    }
}

impl<'b> Place<'b> {
    pub fn new(builder: &'b Builder<'b>, like: &TensorType, sizes: Vec<Size>) -> Place<'b> {
        Place(builder.memory(Kind::Empty, &TensorType::contiguous(like.dtype, like.device, sizes)))
    }

    pub fn builder(self) -> &'b Builder<'b> {
        self.0.builder
    }

    pub fn sizes(self) -> Vec<Size> {
        self.0.sizes()
    }

    fn strides(self) -> Vec<Size> {
        self.0.position().expect("a place is a window").strides
    }

    pub fn reshaped(self, sizes: &[Size]) -> Option<Place<'b>> {
        Some(self.0.reshape(sizes)).filter(|tensor| tensor.position().is_some()).map(Place)
    }

    pub fn permuted(self, dims: &[usize]) -> Place<'b> {
        Place(self.0.permute(dims))
    }

    pub fn transposed(self) -> Place<'b> {
        self.permuted(&swapping_last(self.0.rank()))
    }

    /// The size and the stride of a dim, which may count from the end.
    pub fn along(self, dim: i64) -> Option<(Size, Size)> {
        let dim = usize::try_from(if dim < 0 { dim + self.0.rank() as i64 } else { dim }).ok()?;
        Some((self.sizes().get(dim)?.clone(), self.strides().swap_remove(dim)))
    }

    /// The permutation that puts the elements in the order of their memory.
    pub fn order(self) -> Option<Vec<usize>> {
        let order = dim_order(&self.0.pace());
        let sorted = self.permuted(&order);
        same_layout(&sorted.sizes(), &sorted.strides(), &contiguous_strides(&sorted.sizes())).then_some(order)
    }
}

/// A node that reads the scores, or something of their shape, other than to view or copy them.
#[derive(Clone, Copy)]
pub struct Reader<'g, 'b> {
    pub position: usize,
    pub node: &'g Node,
    pub operand: Value,
    pub place: Place<'b>,
}

impl<'g> Survey<'g> {
    pub fn rearranges(&self, node: &Node) -> bool {
        matches!(node.op, Op::View(View::Reshape | View::Permute(_))) || self.copies(node)
    }

    /// `None` if the value leaves the graph, or is rearranged in a way that strides cannot express.
    pub fn readers<'b>(&self, value: Value, place: Place<'b>) -> Option<Vec<Reader<'g, 'b>>> {
        let (mut readers, mut open) = (Vec::new(), vec![(value, place)]);
        while let Some((operand, place)) = open.pop() {
            if self.leaves_graph[operand.index()] {
                return None;
            }
            for &position in &self.users[operand.index()] {
                let node = &self.graph.nodes[position];
                match &node.op {
                    Op::View(View::Permute(dims)) => open.push((node.result()?, place.permuted(dims))),
                    _ if self.rearranges(node) => {
                        open.push((node.result()?, place.reshaped(&self.ty(node.result()?).sizes)?));
                    }
                    _ => readers.push(Reader { position, node, operand, place }),
                }
            }
        }
        Some(readers)
    }

    pub fn only_reader<'b>(&self, value: Value, place: Place<'b>) -> Option<Reader<'g, 'b>> {
        let [reader] = self.readers(value, place)?[..] else { return None };
        Some(reader)
    }
}
