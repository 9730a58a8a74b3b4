//! The probed torch, and conversions between its types and ours.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::OnceLock;

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};
use stoker_ir::{DType, Device};

use crate::layout::Layout;
use crate::state::Flags;
use crate::symbols::{Loaded, Symbols};
use crate::tls::{Keys, Tls};
use crate::{Blas, Obj};

/// Minor versions of torch 2.
const SUPPORTED: RangeInclusive<u32> = 11..=16;

/// `c10::DeviceType`.
pub(crate) const CPU: i8 = 0;
pub(crate) const CUDA: i8 = 1;
pub(crate) const META: i8 = 14;

/// Why this process's torch cannot be used.
#[derive(Clone, Debug)]
pub struct UnknownTorch(String);

impl UnknownTorch {
    pub(crate) fn new(reason: impl Into<String>) -> UnknownTorch {
        UnknownTorch(reason.into())
    }
}

impl fmt::Display for UnknownTorch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "this build of PyTorch is not supported: {}", self.0)
    }
}

impl std::error::Error for UnknownTorch {}

impl From<PyErr> for UnknownTorch {
    fn from(error: PyErr) -> UnknownTorch {
        UnknownTorch(error.to_string())
    }
}

impl From<UnknownTorch> for PyErr {
    fn from(error: UnknownTorch) -> PyErr {
        PyRuntimeError::new_err(error.to_string())
    }
}

pub struct Torch {
    version: String,
    module: Py<PyModule>,
    tensor_type: Py<PyType>,
    tensor_base: Py<PyType>,
    parameter_type: Py<PyType>,
    device_type: Py<PyType>,
    /// By [`DType`]: the `torch.dtype`, and its `c10::ScalarType`.
    dtypes: Vec<(Py<PyAny>, u8)>,
    pub(crate) dtype_by_code: [Option<DType>; 256],
    pub(crate) forward_ad: Py<PyDict>,
    pub(crate) symbols: Symbols,
    pub(crate) tls: Tls,
    pub(crate) keys: Keys,
    pub(crate) flags: Flags,
    pub(crate) layout: Layout,
    blas: Option<Blas>,
}

static TORCH: OnceLock<Result<Torch, UnknownTorch>> = OnceLock::new();

impl Torch {
    /// Imports and probes torch at the first call.
    #[inline]
    pub fn get(py: Python<'_>) -> Result<&'static Torch, UnknownTorch> {
        // Probing may give up the GIL, so it cannot run under the cell's lock. Two threads may both do it.
        let probed = TORCH.get().unwrap_or_else(|| {
            let probed = Torch::probe(py);
            TORCH.get_or_init(|| probed)
        });
        probed.as_ref().map_err(Clone::clone)
    }

    #[cold]
    fn probe(py: Python<'_>) -> Result<Torch, UnknownTorch> {
        let module = py.import("torch")?;
        let version = module.getattr("__version__")?.str()?.to_string();
        if !is_supported(&version) {
            let (oldest, newest) = (SUPPORTED.start(), SUPPORTED.end());
            return Err(UnknownTorch(format!("it is version {version}, and stoker needs 2.{oldest} to 2.{newest}")));
        }
        let library = Loaded::open()?;
        crate::profiler::observe_blocks();
        let symbols = Symbols::find(library)?;
        let tls = Tls::find(library, &symbols)?;
        let _pristine = tls.pristine();

        let mut dtypes = Vec::new();
        let mut dtype_by_code = [None; 256];
        for &dtype in DType::ALL {
            let name = format!("aoti_torch_dtype_{}", dtype.name());
            // SAFETY: these functions take nothing and return a constant.
            let code = unsafe { library.function::<extern "C" fn() -> i32>(&name) }
                .ok_or_else(|| UnknownTorch(format!("it does not export {name}")))?() as u8;
            dtypes.push((module.getattr(dtype.name())?.unbind(), code));
            dtype_by_code[usize::from(code)] = Some(dtype);
        }
        let class = |owner: &Obj<'_>, name: &str| -> PyResult<Py<PyType>> {
            Ok(owner.getattr(name)?.cast_into::<PyType>()?.unbind())
        };
        let torch = Torch {
            version,
            tensor_type: class(&module, "Tensor")?,
            tensor_base: class(&module.getattr("_C")?, "TensorBase")?,
            parameter_type: class(&module.getattr("nn")?, "Parameter")?,
            device_type: class(&module, "device")?,
            dtypes,
            dtype_by_code,
            forward_ad: py.import("torch.autograd.forward_ad")?.dict().unbind(),
            keys: Keys::probe(&module)?,
            flags: Flags::find(library),
            layout: Layout::probe(&module, &symbols)?,
            blas: Blas::find(library),
            symbols,
            tls,
            module: module.unbind(),
        };
        crate::layout::cross_check(py, &torch)?;
        crate::tls::cross_check(py, &torch)?;
        crate::threads::watch_forks();
        Ok(torch)
    }

    /// As `torch.__version__`, such as `2.16.0+cpu`.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// The `16` of torch 2.16.
    pub fn minor_version(&self) -> u32 {
        self.version.split('.').nth(1).and_then(|minor| minor.parse().ok()).expect("the version was checked")
    }

    pub fn module<'py>(&self, py: Python<'py>) -> &Bound<'py, PyModule> {
        self.module.bind(py)
    }

    /// `torch.Tensor`.
    pub fn tensor_type<'py>(&self, py: Python<'py>) -> &Bound<'py, PyType> {
        self.tensor_type.bind(py)
    }

    /// `torch._C.TensorBase`.
    pub fn tensor_base<'py>(&self, py: Python<'py>) -> &Bound<'py, PyType> {
        self.tensor_base.bind(py)
    }

    /// `torch.nn.Parameter`.
    pub fn parameter_type<'py>(&self, py: Python<'py>) -> &Bound<'py, PyType> {
        self.parameter_type.bind(py)
    }

    /// MKL's matrix products, where this build exports them.
    pub fn blas(&self) -> Option<&Blas> {
        self.blas.as_ref()
    }

    pub fn dtype_to_python<'py>(&self, py: Python<'py>, dtype: DType) -> Obj<'py> {
        self.dtypes[dtype as usize].0.bind(py).clone()
    }

    /// `None` for anything but a `torch.dtype` that the IR has.
    pub fn dtype_of(&self, object: &Obj<'_>) -> Option<DType> {
        self.dtypes.iter().position(|(known, _)| object.is(known)).map(|index| DType::ALL[index])
    }

    pub(crate) fn dtype_code(&self, dtype: DType) -> i32 {
        self.dtypes[dtype as usize].1.into()
    }

    pub fn device_to_python<'py>(&self, py: Python<'py>, device: Device) -> PyResult<Obj<'py>> {
        let class = self.device_type.bind(py);
        match device {
            Device::Cpu => class.call1(("cpu",)),
            Device::Cuda(index) => class.call1(("cuda", index)),
            Device::Meta => class.call1(("meta",)),
        }
    }

    /// `None` for anything but a `torch.device` that the IR has. `cuda` with no index is not one.
    pub fn device_of(&self, object: &Obj<'_>) -> Option<Device> {
        let py = object.py();
        if !object.get_type().is(&self.device_type) {
            return None;
        }
        match object.getattr(intern!(py, "type")).ok()?.extract::<&str>().ok()? {
            "cpu" => Some(Device::Cpu),
            "cuda" => object.getattr(intern!(py, "index")).ok()?.extract().ok().map(Device::Cuda),
            "meta" => Some(Device::Meta),
            _ => None,
        }
    }

    /// The `OpOverload` with a name such as `aten.add.Tensor`.
    pub fn operator<'py>(&self, py: Python<'py>, name: impl std::fmt::Display) -> PyResult<Obj<'py>> {
        name.to_string()
            .split('.')
            .try_fold(self.module(py).getattr(intern!(py, "ops"))?, |owner, part| owner.getattr(part))
    }
}

fn is_supported(version: &str) -> bool {
    let mut parts = version.split('.');
    parts.next() == Some("2")
        && parts.next().and_then(|minor| minor.parse().ok()).is_some_and(|m| SUPPORTED.contains(&m))
}

#[cfg(test)]
mod tests {
    use super::is_supported;

    #[test]
    fn only_known_versions_are_supported() {
        assert!(is_supported("2.11.0") && is_supported("2.16.0+cu132") && is_supported("2.14.0a0+git1234"));
        assert!(!is_supported("2.10.1") && !is_supported("2.17.0") && !is_supported("3.12.0") && !is_supported(""));
    }
}
