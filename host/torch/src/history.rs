//! The edges of autograd's graph, which Python can read but not copy, and the hooks of its nodes.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use stoker_ir::{DType, Device};

use crate::{Obj, Tensor, TensorRef, Torch, UnknownTorch};

/// Room for a `torch::autograd::Edge`: a pointer to its node, which may be a shared one, and a number.
#[repr(C)]
pub(crate) struct RawEdge([usize; 4]);

/// Where a tensor's gradient went at one moment. It holds none of the tensor's memory.
pub struct History(Tensor);

/// A node's lists of hooks lie within this many words, and an accumulator is longer.
const NODE_WORDS: usize = 48;

impl Torch {
    /// Gives the address of the node.
    fn copy_edge(&self, from: TensorRef<'_>, to: TensorRef<'_>) -> *const usize {
        // SAFETY: both are live, and reading `from`'s history has just been seen not to throw. The edge is moved into
        // `to`, which leaves nothing to destroy.
        unsafe {
            let mut edge = (self.symbols.gradient_edge)(from.handle());
            let node = edge.0[0] as *const usize;
            (self.symbols.set_gradient_edge)(to.handle(), &mut edge);
            node
        }
    }

    fn node_of(&'static self, tensor: &Obj<'_>) -> PyResult<(History, *const usize)> {
        // A view makes its node anew after a write, and may refuse to.
        tensor.getattr(intern!(tensor.py(), "grad_fn"))?;
        let holder = Tensor::empty(self, DType::F32, Device::Cpu, &[0], &[1]);
        let (from, holder) = TensorRef::with(self, tensor).zip(holder).ok_or_else(|| UnknownTorch::new("no tensor"))?;
        let node = self.copy_edge(from, holder.get());
        Ok((History(holder), node))
    }

    pub fn history_of(&'static self, tensor: &Obj<'_>) -> PyResult<History> {
        Ok(self.node_of(tensor)?.0)
    }

    /// A new tensor on the same memory and with the same version counter, whose gradient goes where `history` says.
    pub fn with_history<'py>(&self, contents: &Obj<'py>, history: &History) -> PyResult<Obj<'py>> {
        let alias = contents.call_method0(intern!(contents.py(), "detach"))?;
        self.set_history(&alias, history);
        Ok(alias)
    }

    /// For a tensor that is no view.
    pub fn set_history(&self, tensor: &Obj<'_>, history: &History) {
        TensorRef::with(self, tensor).into_iter().for_each(|tensor| _ = self.copy_edge(history.0.get(), tensor));
    }

    /// Gives `target` the contents of `source`, and its history too, as an operator that worked in place would have.
    pub fn overwrite(&'static self, target: &Obj<'_>, source: &Obj<'_>) -> PyResult<()> {
        let py = target.py();
        let has = |name| PyResult::Ok(!target.getattr(name)?.is_none());
        // Only an operator knows how to change the history of a view's base, and to move hooks. It costs a node.
        let needs_operator = has(intern!(py, "_base"))?
            || has(intern!(py, "_backward_hooks"))?
            || target.getattr(intern!(py, "retains_grad"))?.is_truthy()?;
        let _mode = self.with_grad(needs_operator);
        target.call_method1(intern!(py, "copy_"), (source,))?;
        if !needs_operator {
            self.set_history(target, &self.history_of(source)?);
        }
        Ok(())
    }

    /// Whether the node that fills a leaf's `grad` has hooks of its own, as libraries for data parallelism add.
    pub fn accumulator_has_hooks(&'static self, leaf: &Obj<'_>) -> PyResult<bool> {
        static LISTS: PyOnceLock<[usize; 2]> = PyOnceLock::new();
        let py = leaf.py();
        let lists = LISTS.get_or_try_init(py, || {
            PyResult::Ok([self.find_hooks(py, "register_prehook")?, self.find_hooks(py, "register_hook")?])
        })?;
        let _no_overrides = self.with_grad(true);
        let (_held, node) = self.node_of(leaf)?;
        // SAFETY: the node is held, and each list is a `std::vector`, which starts with its beginning and its end.
        Ok(!node.is_null() && lists.iter().any(|at| unsafe { *node.add(*at) != *node.add(at + 1) }))
    }

    /// The word of a node at which the list starts that this method adds to.
    fn find_hooks(&'static self, py: Python<'_>, method: &str) -> PyResult<usize> {
        let _tracked = self.pristine();
        let leaf = self.module(py).call_method1("empty", (0,))?.call_method0("requires_grad_")?;
        let (_held, node) = self.node_of(&leaf)?;
        let edges = leaf.get_item(py.Ellipsis())?.getattr("grad_fn")?.getattr("next_functions")?;
        let accumulator = edges.get_item(0)?.get_item(0)?;
        // SAFETY: the node is held, and is this long.
        let words = || unsafe { node.cast::<[usize; NODE_WORDS]>().read() };
        let before = words();
        accumulator.call_method1(method, (py.get_type::<pyo3::types::PyTuple>(),))?;
        let after = words();
        let gained_one = |at: &usize| before[*at..at + 2] == [0, 0] && after[at + 1] == after[*at] + size_of::<usize>();
        Ok((0..NODE_WORDS - 1).find(gained_one).ok_or_else(|| UnknownTorch::new("its nodes have an unknown layout"))?)
    }
}
