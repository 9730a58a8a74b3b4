//! Cuts a distributed model into a chain of graphs.
//!
//! A graph is one autograd node, which gives all of its gradients at once. With a graph for each of DDP's buckets,
//! one bucket is reduced while the next one's gradients are computed.

use std::cell::{Cell, RefCell};

use pyo3::prelude::*;
use rustc_hash::FxHashSet;
use stoker_ir::guard::{Access, Literal};
use stoker_torch::TensorRef;

use crate::Obj;
use crate::known::{Known, address, is_kind};
use crate::tracer::{Args, Tracer};

/// DDP's own default.
const USUAL_BUCKET_BYTES: usize = 25 << 20;

/// The bytes of parameters after which a graph ends. Any size gives a right plan, so it is not guarded.
pub fn bucket_bytes(known: &Known<'_>) -> usize {
    let chosen = || {
        let class = known.sys.getattr("modules")?.get_item("torch.nn.parallel")?.getattr("DistributedDataParallel")?;
        class.getattr("_active_ddp_module")?.getattr("bucket_bytes_cap")?.extract()
    };
    chosen().unwrap_or(USUAL_BUCKET_BYTES)
}

pub struct Chain {
    /// `None` makes no cuts.
    bucket_bytes: Option<usize>,
    /// The stand-ins of the parameters that have been used, which the tracer's reads keep alive.
    used: RefCell<FxHashSet<usize>>,
    bytes_in_graph: Cell<usize>,
    pub was_cut: Cell<bool>,
}

impl Chain {
    pub fn new(bucket_bytes: Option<usize>) -> Self {
        Chain { bucket_bytes, used: RefCell::default(), bytes_in_graph: Cell::new(0), was_cut: Cell::new(false) }
    }

    pub fn restart(&self) {
        self.used.take();
        self.bytes_in_graph.set(0);
    }
}

impl<'py> Tracer<'_, 'py> {
    /// Ends a graph that has a bucket's worth of parameters, if these operands bring another.
    pub(super) fn cut_if_bucket_is_full(&self, args: &Args<'py>) -> PyResult<()> {
        let chain = self.chain;
        let Some(bucket) = chain.bucket_bytes.filter(|_| self.request.state.grad_enabled()) else { return Ok(()) };
        let is_new = |value: &Obj<'py>| chain.used.borrow_mut().insert(address(value));
        let added: usize = args.values().filter_map(|value| self.trained_bytes(value).filter(|_| is_new(value))).sum();
        if added > 0 && chain.bytes_in_graph.get() >= bucket {
            chain.bytes_in_graph.set(0);
            if self.is_distributed()? {
                chain.was_cut.set(true);
                // The graph may have drawn random numbers, or written to a buffer.
                self.committed.set(true);
                self.end_graph()?;
            }
        }
        chain.bytes_in_graph.set(chain.bytes_in_graph.get() + added);
        Ok(())
    }

    fn trained_bytes(&self, value: &Obj<'py>) -> Option<usize> {
        let real = self.found(self.origin(value)?).filter(|real| is_kind(real, &self.known.parameter))?;
        TensorRef::of(&real).filter(|tensor| tensor.requires_grad()).map(|tensor| tensor.byte_span().len())
    }

    /// Guarded, so that a plan from a lone process is not taken for a rank's. Small models never ask.
    fn is_distributed(&self) -> PyResult<bool> {
        let module = self.path(Access::Module("torch.distributed.distributed_c10d".to_owned()));
        let entry = |owner, name: &str| Access::Key(self.path(Access::InstanceDict(owner)), Literal::Str(name.into()));
        let world = self.path(entry(module, "_world"));
        Ok(self.read(entry(world, "_default_pg"))?.is_some_and(|group| !group.is_none()))
    }
}
