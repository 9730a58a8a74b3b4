//! Matrix products that make no Python objects.

use stoker_executor::{Linker, Window};
use stoker_ir::graph::{Arg, Aten};
use stoker_ir::{Device, Operator, Real, Size, program};
use stoker_torch::GpuProducts;

use crate::Failure;
use crate::frame::Frame;

pub(crate) struct Product {
    functions: &'static GpuProducts,
    operands: Vec<Window>,
    out: Window,
}

fn is_one<T>(arg: &Arg<T>) -> bool {
    matches!(arg, Arg::Int(Size::Const(1))) || matches!(arg, Arg::Real(Real::Const(value)) if value.get() == 1.0)
}

impl Product {
    /// `None` unless the call is a plain product on one GPU.
    pub fn link(
        op: &Aten,
        args: &[Arg<program::Window>],
        results: &[Option<program::Window>],
        linker: &mut Linker<'_>,
    ) -> Option<Product> {
        let operands = match (op.operator, args) {
            (Operator::Mm | Operator::Bmm, _) => args,
            (Operator::Addmm, [operands @ .., beta, alpha]) if is_one(beta) && is_one(alpha) => operands,
            _ => return None,
        };
        let [Some(out)] = results else { return None };
        let device = Some(linker.device(out.buffer)).filter(|device| matches!(device, Device::Cuda(_)))?;
        let operands = operands.iter().map(|arg| match arg {
            Arg::Tensor(window) if linker.device(window.buffer) == device => Some(linker.window(window)),
            _ => None,
        });
        let operands = operands.collect::<Option<_>>()?;
        Some(Product { functions: GpuProducts::get()?, operands, out: linker.window(out) })
    }

    /// Returns false if the operator must be called after all, which then raises as eager does.
    pub fn run(&self, frame: &mut Frame<'_, '_>) -> Result<bool, Failure> {
        let operands: Option<Vec<_>> = self.operands.iter().map(|window| frame.tensor(window)).collect();
        let Some(operands) = operands else { return Ok(false) };
        let out = frame.empty_like(&self.out)?;
        let is_done = self.functions.multiply(&out, &operands);
        if is_done {
            frame.hold(self.out.buffer, out);
        }
        Ok(is_done)
    }
}
