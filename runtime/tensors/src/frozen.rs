//! What has been folded and packed from each set of frozen weights that a graph has met.
//!
//! Equal modules share a plan, so there can be many sets. One is known by its addresses and version counters. It is
//! forgotten when any of its storages is freed, so no address is ever mistaken for an earlier one.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyWeakrefReference};
use stoker_executor::{Kernels, Slots};
use stoker_ir::{Bindings, program};
use stoker_torch::Obj;

use crate::failure::Failure;
use crate::frame::Inputs;
use crate::schedule::Schedule;
use crate::views::tensor;

/// Locked only under the GIL, and never while Python code can run.
type Sets = Mutex<Vec<Arc<Derived>>>;

pub struct Frozen {
    inputs: Vec<usize>,
    fold: Schedule,
    slots: usize,
    sets: Arc<Sets>,
}

pub struct Derived {
    addresses: Vec<usize>,
    versions: Vec<i64>,
    storages: Vec<Py<PyWeakrefReference>>,
    pub folded: Vec<Py<PyAny>>,
    pub packed: Box<Slots>,
}

fn lock(sets: &Sets) -> MutexGuard<'_, Vec<Arc<Derived>>> {
    sets.lock().unwrap_or_else(PoisonError::into_inner)
}

fn forget(sets: &Sets, is_stale: impl Fn(&Derived) -> bool) {
    let stale: Vec<_> = lock(sets).extract_if(.., |set| is_stale(set)).collect();
    drop(stale);
}

impl Frozen {
    pub fn link(py: Python<'_>, frozen: &program::Frozen, kernels: Kernels<'_>, slots: usize) -> PyResult<Frozen> {
        let fold = Schedule::link(py, &frozen.fold, kernels)?;
        Ok(Frozen { inputs: frozen.inputs.clone(), fold, slots, sets: Arc::default() })
    }

    pub fn derive<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Obj<'py>],
        bindings: &mut Bindings,
    ) -> Result<Arc<Derived>, Failure> {
        let _below = self.fold.torch.below_autograd();
        let weights = || self.inputs.iter().map(|position| &inputs[*position]);
        let (mut addresses, mut versions) = (Vec::new(), Vec::new());
        for weight in weights() {
            let found = tensor(weight)?;
            addresses.push(found.data_ptr().addr());
            versions.push(if found.is_inference() { 0 } else { weight.getattr(intern!(py, "_version"))?.extract()? });
        }
        if let Some(set) = lock(&self.sets).iter().find(|set| set.addresses == addresses && set.versions == versions) {
            return Ok(set.clone());
        }
        forget(&self.sets, |set| set.addresses == addresses);

        let outputs = self.fold.run(py, Inputs::Borrowed(inputs), &[], bindings, &mut false)?;
        let folded = outputs.into_iter().flatten().map(Bound::unbind).collect();
        let sets = Arc::downgrade(&self.sets);
        let on_free = PyCFunction::new_closure(py, None, None, move |args, _| {
            let reference = args.get_item(0)?;
            if let Some(sets) = Weak::upgrade(&sets) {
                forget(&sets, |set| set.storages.iter().any(|storage| storage.is(&reference)));
            }
            PyResult::Ok(())
        })?;
        let watch = |weight: &Obj<'py>| {
            let storage = weight.call_method0(intern!(py, "untyped_storage"))?;
            Ok(PyWeakrefReference::new_with(&storage, &on_free)?.unbind())
        };
        let storages = weights().map(watch).collect::<PyResult<_>>()?;
        let packed = std::iter::repeat_with(OnceLock::new).take(self.slots).collect();
        let set = Arc::new(Derived { addresses, versions, storages, folded, packed });
        lock(&self.sets).push(set.clone());
        Ok(set)
    }
}
