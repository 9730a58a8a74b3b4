//! Batched products for the older releases of torch, whose `matmul` would fix every size of its operands.

use pyo3::prelude::*;
use stoker_ir::Operator;
use stoker_ir::Size;

use super::Invocation;
use crate::arguments::Operand;
use crate::numbers::{Number, eq, to_python};
use crate::session::Session;
use crate::{Failure, Obj};

/// The minor version from which `matmul` is known to keep sizes symbolic.
pub(super) const SYMBOLIC_MATMUL: u32 = 16;

impl<'py> Invocation<'_, 'py> {
    /// `matmul` or `linear`. `None` where the real function will do, if only to raise its error.
    pub(super) fn batched_product(
        &self,
        name: &str,
        object: &Obj<'py>,
        left: &Operand,
    ) -> Result<Option<Obj<'py>>, Failure> {
        let (py, session) = (self.this.py(), self.this.get());
        let Some((other, right)) = self.tensor(1, if name == "linear" { "weight" } else { "other" }) else {
            return Ok(None);
        };
        let (left, right) = (&left.ty.sizes[..], &right.ty.sizes[..]);
        let is_static = left.iter().chain(right).all(|size| size.as_const().is_some());
        if is_static || left.is_empty() || right.is_empty() || left.len().max(right.len()) < 3 || self.args.is_empty() {
            return Ok(None);
        }
        if self.argument(usize::MAX, "out").is_some_and(|out| !out.is_none()) {
            return Ok(None);
        }
        let shape = |parts: &[&[Size]]| -> PyResult<Vec<Obj<'py>>> {
            parts.concat().into_iter().map(|size| to_python(py, &session.symbols, &Number::Int(size))).collect()
        };
        let count = |sizes: &[Size]| [sizes.iter().fold(Size::ONE, |count, size| count * size)];
        let unfold = session.torch.operator(py, Operator::UnsafeView)?;

        if right.len() <= 2 {
            let (rows, inner) = left.split_at(left.len() - 1);
            let columns = if name == "linear" { &right[..right.len() - 1] } else { &right[1..] };
            let (folded, whole) = (shape(&[&count(rows), inner])?, shape(&[rows, columns])?);
            let mut args: Vec<Obj<'py>> = self.args.iter().collect();
            args[0] = Session::record(self.this, || object.call_method1("reshape", (folded,)))?;
            let product = self.call_with(args)?;
            return Session::record(self.this, || unfold.call1((product, whole)).map(Some));
        }
        if name == "linear" {
            return Ok(None);
        }

        let (own_batch, matrix) = left.split_at(left.len().saturating_sub(2));
        let (other_batch, other_matrix) = right.split_at(right.len() - 2);
        let mut batch = if own_batch.len() > other_batch.len() { own_batch } else { other_batch }.to_vec();
        for (size, (own, other)) in batch.iter_mut().rev().zip(own_batch.iter().rev().zip(other_batch.iter().rev())) {
            let takes_other = own != other && session.symbols.decide(&eq(own, 1)).ok_or_else(Failure::needs_value)?;
            size.clone_from(if takes_other { other } else { own });
        }
        let rows = &matrix[..matrix.len() - 1];
        let matrix = [&count(rows), &matrix[rows.len()..]].concat();
        let stacked = |operand: &Obj<'py>, matrix: &[Size]| {
            let expanded = operand.call_method1("expand", (shape(&[&batch, matrix])?,))?;
            expanded.call_method1("reshape", (shape(&[&count(&batch), matrix])?,))
        };
        Session::record(self.this, || {
            let product = stacked(object, &matrix)?.call_method1("bmm", (stacked(&other, other_matrix)?,))?;
            unfold.call1((product, shape(&[&batch, rows, &other_matrix[1..]])?)).map(Some)
        })
    }
}
