//! torch's small C++ objects that are nothing but their value, such as placements and sets of dispatch keys.

use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use stoker_ir::guard::Access;
use stoker_record::is_torchs_own;

use crate::Obj;
use crate::known::has_type;
use crate::protocols::attributes::raw_instance_dict;
use crate::tracer::{Args, Note, Tracer};

/// With the class, these are all that there is to a placement.
const FIELDS: [&str; 3] = ["dim", "split_factor", "reduce_op"];

fn is_named(class: &Obj<'_>, module: &str, name: &str) -> bool {
    let has = |attribute, wanted: &str| class.getattr(attribute).is_ok_and(|found| found.eq(wanted).unwrap_or(false));
    has("__name__", name) && has("__module__", module)
}

fn is_key_set(class: &Obj<'_>) -> bool {
    is_named(class, "torch", "DispatchKeySet") || is_named(class, "torch._C", "DispatchKeySet")
}

fn is_value_class(class: &Obj<'_>) -> bool {
    const MODULES: [&str; 2] = ["torch._C._distributed", "torch.distributed.tensor.placement_types"];
    let is_placement = |class: &Bound<'_, PyType>| {
        class.mro().iter().any(|it| MODULES.iter().any(|module| is_named(&it, module, "Placement")))
    };
    !class.get_type().is(class.py().get_type::<PyType>())
        && (is_key_set(class) || is_torchs_own(class) && class.cast::<PyType>().is_ok_and(is_placement))
}

impl<'py> Tracer<'_, 'py> {
    /// An equal value that torch's own code can be given for real, with guards on all of it.
    pub(super) fn pinned_value(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        let otherwise = |item: &Obj<'py>| {
            let class = item.get_type();
            if self.is_symbolic_number(item) {
                return self.concrete(item).map(Some);
            } else if let Ok(items) = item.cast::<PyTuple>() {
                let items = items.iter().map(|item| self.pinned_value(&item)).collect::<PyResult<Vec<_>>>()?;
                return self.tuple_of_class(&class, &items).map(Some);
            } else if is_value_class(&class) {
                self.pin_fields(item)?;
            } else if is_named(&class, "torch.distributed.device_mesh", "DeviceMesh") {
                self.plain(&self.call_model("facts_of_mesh", &[item])?)?;
            } else if is_torchs_own(&class) && class.hasattr("__dataclass_fields__")? {
                for name in class.getattr("__dataclass_fields__")?.try_iter()? {
                    self.pinned_value(&self.get_attr(item, name?.extract()?)?)?;
                }
            } else if !self.is_torch_enum(item) && self.outside(item).is_some() {
                return Ok(None);
            }
            Ok(Some(item.clone()))
        };
        self.plain_copy(value, 0, &otherwise)?.ok_or_else(|| self.opaque(value))
    }

    fn pin_fields(&self, value: &Obj<'py>) -> PyResult<()> {
        let Some(path) = self.outside(value) else { return Ok(()) };
        if is_key_set(&value.get_type()) {
            return self
                .pin(self.reading_method(path, "raw_repr", Vec::new()))
                .map(drop)
                .ok_or_else(|| self.opaque(value));
        }
        if raw_instance_dict(value).is_some_and(|attributes| attributes.is_truthy().unwrap_or(true)) {
            return Err(self.opaque(value));
        }
        FIELDS.into_iter().for_each(|name| _ = self.pin(Access::Field(path, name.to_owned())));
        Ok(())
    }

    /// A C method of such a value, none of which changes it.
    pub fn value_method(&self, function: &Obj<'py>, args: &Args<'py>) -> PyResult<Option<Obj<'py>>> {
        let is_method = has_type(function, &self.known.builtin_function)
            && args.positional.first().is_some_and(|first| is_value_class(&first.get_type()))
            && !matches!(function.getattr("__name__")?.extract()?, "__init__" | "__setstate__");
        if !is_method {
            return self.enum_method(function, args);
        }
        let result = args.try_map(|value| self.pinned_value(value))?.apply(function)?;
        self.note_birth(&result);
        Ok(Some(result))
    }

    /// Makes one, if that is what calling `class` does.
    pub fn new_value(&self, class: &Obj<'py>, args: &Args<'py>) -> PyResult<Option<Obj<'py>>> {
        if !is_value_class(class) {
            return self.attention_params(class, args);
        }
        let args = args.try_map(|value| self.pinned_value(value))?;
        let value = args.apply(class)?;
        self.add_note(&value, Note::MadeBy(class.clone(), args));
        Ok(Some(value))
    }
}
