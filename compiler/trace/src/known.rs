//! Python objects that the interpreter recognises or uses itself.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::FxHashMap;

use crate::Obj;
use crate::treatment::Treatment;

pub struct Numpy<'py> {
    pub array: Obj<'py>,
    pub scalar: Obj<'py>,
    pub dtype: Obj<'py>,
}

pub struct Known<'py> {
    pub builtins: Obj<'py>,
    pub function: Obj<'py>,
    pub method: Obj<'py>,
    pub cell: Obj<'py>,
    pub code: Obj<'py>,
    pub module: Obj<'py>,
    pub mapping_proxy: Obj<'py>,
    pub builtin_function: Obj<'py>,
    pub method_wrapper: Obj<'py>,
    pub union: Obj<'py>,
    pub generator: Obj<'py>,
    pub member_descriptor: Obj<'py>,
    pub partial: Obj<'py>,
    pub thread_local: Obj<'py>,
    pub random_generator: Obj<'py>,
    pub pattern: Obj<'py>,
    pub deque: Obj<'py>,
    pub ordered_dict: Obj<'py>,
    pub default_dict: Obj<'py>,
    pub tensor: Obj<'py>,
    pub parameter: Obj<'py>,
    pub shape: Obj<'py>,
    /// The package `stoker._models`. Its functions need no guards, since they change only with stoker.
    pub models: Obj<'py>,
    /// The globals of each of its modules.
    model_globals: Vec<Obj<'py>>,
    /// Models by the name of the C function that each stands for.
    pub native_models: FxHashMap<String, Obj<'py>>,
    /// Python functions that are not simply inlined, by their own address or their code's, each with its treatment.
    pub special_functions: FxHashMap<usize, (Obj<'py>, Treatment)>,
    /// The folders of the standard library and of torch.
    pub library_folders: Vec<String>,
    /// The names by which torch reports operators' methods to `__torch_function__`.
    pub reported_names: Obj<'py>,
    /// Only if the program has imported it.
    pub numpy: Option<Numpy<'py>>,
    pub sys: Obj<'py>,
    /// `stoker._special.remembered`.
    pub remembered: Obj<'py>,
}

impl<'py> Known<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        let from = |module: &str, name: &str| py.import(module)?.getattr(name);
        let models = py.import("stoker._models")?;
        py.import("stoker._shared")?;
        py.import("stoker._gradients")?;
        let mut special_functions = FxHashMap::default();
        for pair in from("stoker._special", "special_functions")?.call0()?.try_iter()? {
            let pair = pair?.cast_into::<PyTuple>()?;
            let function = pair.get_item(0)?;
            special_functions.insert(address(&function), (function, Treatment::named(pair.get_item(1)?.extract()?)?));
        }
        let mut native_models = FxHashMap::default();
        for (name, model) in models.getattr("MODELS")?.cast_into::<PyDict>()? {
            native_models.insert(name.extract()?, model);
        }
        let numpy = || {
            PyResult::Ok(Numpy {
                array: from("numpy", "ndarray")?,
                scalar: from("numpy", "generic")?,
                dtype: from("numpy", "dtype")?,
            })
        };
        Ok(Known {
            builtins: py.import("builtins")?.into_any(),
            function: from("types", "FunctionType")?,
            method: from("types", "MethodType")?,
            cell: from("types", "CellType")?,
            code: from("types", "CodeType")?,
            module: from("types", "ModuleType")?,
            mapping_proxy: from("types", "MappingProxyType")?,
            builtin_function: from("types", "BuiltinFunctionType")?,
            method_wrapper: from("types", "MethodWrapperType")?,
            union: from("types", "UnionType")?,
            generator: from("types", "GeneratorType")?,
            member_descriptor: from("types", "MemberDescriptorType")?,
            partial: from("functools", "partial")?,
            thread_local: from("threading", "local")?,
            random_generator: from("torch", "Generator")?,
            pattern: from("re", "Pattern")?,
            deque: from("collections", "deque")?,
            ordered_dict: from("collections", "OrderedDict")?,
            default_dict: from("collections", "defaultdict")?,
            tensor: from("torch", "Tensor")?,
            parameter: from("torch.nn", "Parameter")?,
            shape: from("torch", "Size")?,
            model_globals: models.getattr("NAMESPACES")?.extract()?,
            models: models.into_any(),
            native_models,
            special_functions,
            library_folders: from("stoker._special", "LIBRARY_FOLDERS")?.extract()?,
            reported_names: from("stoker._special", "REPORTED_NAMES")?,
            numpy: if from("sys", "modules")?.contains("numpy")? { Some(numpy()?) } else { None },
            sys: py.import("sys")?.into_any(),
            remembered: from("stoker._special", "remembered")?,
        })
    }

    pub fn is_model(&self, function: &Obj<'py>) -> PyResult<bool> {
        let globals = function.getattr("__globals__")?;
        Ok(self.model_globals.iter().any(|own| own.is(&globals)))
    }

    pub fn builtin(&self, name: &str) -> PyResult<Obj<'py>> {
        self.builtins.getattr(name)
    }
}

/// An object's identity. Every table keyed by it also holds the object, so that no address is reused.
pub fn address<T>(object: &Bound<'_, T>) -> usize {
    object.as_ptr() as usize
}

pub fn has_type(object: &Obj<'_>, class: &Obj<'_>) -> bool {
    object.get_type_ptr() as usize == address(class)
}

/// Whether `base` is in the real MRO of `class`. It asks no metaclass and makes no guard.
pub fn inherits(class: &Obj<'_>, base: &Obj<'_>) -> bool {
    class.is(base) || class.cast::<pyo3::types::PyType>().is_ok_and(|class| class.mro().iter().any(|c| c.is(base)))
}

pub fn is_kind(object: &Obj<'_>, base: &Obj<'_>) -> bool {
    inherits(&object.get_type(), base)
}
