//! Snapshots of the random generators that a graph draws from.

use pyo3::intern;
use pyo3::prelude::*;
use stoker_ir::Device;
use stoker_torch::{Obj, Torch};

/// Each generator, with its state.
#[derive(Default)]
pub struct Snapshot(Vec<(Py<PyAny>, Py<PyAny>)>);

impl Snapshot {
    /// Covers the default generators of these devices, and the objects that are generators.
    pub fn take(py: Python<'_>, torch: &Torch, devices: &[Device], objects: &[Obj<'_>]) -> PyResult<Snapshot> {
        let module = torch.module(py);
        let mut generators = Vec::new();
        for device in devices {
            match device {
                Device::Cpu => generators.push(module.getattr(intern!(py, "default_generator"))?.unbind()),
                Device::Cuda(index) => {
                    generators.push(module.getattr("cuda")?.getattr("default_generators")?.get_item(index)?.unbind());
                }
                Device::Meta => {}
            }
        }
        for object in objects {
            if object.is_instance(&module.getattr(intern!(py, "Generator"))?)? {
                generators.push(object.clone().unbind());
            }
        }
        Snapshot::of(py, generators.into_iter())
    }

    fn of(py: Python<'_>, generators: impl Iterator<Item = Py<PyAny>>) -> PyResult<Snapshot> {
        let with_state = |generator: Py<PyAny>| {
            let state = generator.call_method0(py, intern!(py, "get_state"))?;
            Ok((generator, state))
        };
        generators.map(with_state).collect::<PyResult<_>>().map(Snapshot)
    }

    pub fn restore(&self, py: Python<'_>) -> PyResult<()> {
        self.0
            .iter()
            .try_for_each(|(generator, state)| generator.call_method1(py, intern!(py, "set_state"), (state,)).map(drop))
    }

    /// Lets `run` draw the numbers that followed the snapshot, and leaves the generators as they are now.
    pub fn rewound<T>(&self, py: Python<'_>, run: impl FnOnce() -> T) -> PyResult<T> {
        let now = Snapshot::of(py, self.0.iter().map(|(generator, _)| generator.clone_ref(py)))?;
        self.restore(py)?;
        let result = run();
        now.restore(py)?;
        Ok(result)
    }
}
