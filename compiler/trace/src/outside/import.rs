//! Turns an object found at a path into an interpreter value, with the guards that make that valid.

use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyTuple, PyType};
use stoker_ir::guard::{Access, Check, Literal, Path};
use stoker_record::Failure;

use super::reads::Origin;
use super::sightings::Observed;
use super::texts::is_text;
use crate::Obj;
use crate::known::{address, has_type, is_kind};
use crate::protocols::attributes::raw_instance_dict;
use crate::protocols::raw_class_attr;
use crate::tracer::{Note, Tracer};

/// A longer tuple of literals is guarded as one value, so its numbers never become symbols.
const SHORT_TUPLE: usize = 8;

/// Leaves room for sums of symbols in 64 bits.
const SYMBOL_BOUND: i64 = 1 << 61;

/// The method of a dict that makes a view of this class.
fn view_method(class: &str) -> Option<&'static str> {
    let kind = class.strip_prefix("builtins.dict_").or_else(|| class.strip_prefix("builtins.odict_"))?;
    ["keys", "values", "items"].into_iter().find(|method| *method == kind)
}

impl<'py> Tracer<'_, 'py> {
    pub(super) fn import(&self, path: Path, object: Obj<'py>) -> PyResult<Obj<'py>> {
        if let Some(value) = self.reads.borrow().imported.get(&path) {
            return Ok(value.clone());
        }
        let value = self.import_anew(path, &object)?;
        self.reads.borrow_mut().imported.insert(path, value.clone());
        Ok(value)
    }

    fn import_anew(&self, path: Path, object: &Obj<'py>) -> PyResult<Obj<'py>> {
        if let Some(symbol) = self.import_changing_number(path, object)? {
            return Ok(symbol);
        }
        if let Some(literal) = stoker_guards::literal_of(object) {
            let length = match &literal {
                Literal::Tuple(items)
                    if items.iter().any(|item| matches!(item, Literal::Int(_) | Literal::Float(_))) =>
                {
                    items.len()
                }
                Literal::Shape(sizes) => sizes.len(),
                _ => 0,
            };
            let is_data = literal.has_text() && !self.holds_names(path);
            if is_data && is_text(object) {
                return self.import_text(path, object);
            }
            if !((1..=SHORT_TUPLE).contains(&length) || is_data && matches!(literal, Literal::Tuple(_))) {
                self.check_value(path, object, literal);
                return Ok(object.clone());
            }
            // Equal constants are often one object by chance, so their identity is not worth a guard.
            return self.import_tuple(path, object);
        }
        let earlier = self.reads.borrow().origins.get(&address(object)).cloned();
        if let Some(earlier) = earlier {
            self.check(path, Check::Is(earlier.path));
            return Ok(earlier.value);
        }
        if let Some(name) = self.native_name(object) {
            self.check(path, Check::Native(name.to_string()));
            self.register(path, object, object, false);
            return Ok(object.clone());
        }
        self.register(path, object, object, true);
        let replacement = self.import_by_kind(path, object)?;
        if let Some(value) = &replacement {
            self.register(path, object, value, false);
        }
        Ok(replacement.unwrap_or_else(|| object.clone()))
    }

    fn register(&self, path: Path, object: &Obj<'py>, value: &Obj<'py>, outside: bool) {
        let origin = Origin { path, value: value.clone(), outside };
        let origins = &mut self.reads.borrow_mut().origins;
        origins.insert(address(value), origin.clone());
        origins.insert(address(object), origin);
    }

    fn import_changing_number(&self, path: Path, object: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        if object.is_exact_instance_of::<PyInt>()
            && let Some(value) =
                object.extract::<i64>().ok().filter(|value| (-SYMBOL_BOUND..SYMBOL_BOUND).contains(value))
            && (self.observe(path, Observed::Int, &[value])[0] || self.is_dynamic_argument(path))
        {
            let (symbol, sym) = self.recorder.int_input(self.py, value)?;
            self.check(path, Check::BindInt(sym));
            let guards = &mut self.reads.borrow_mut().guards;
            guards.int_symbols = guards.int_symbols.max(sym.0 + 1);
            return Ok(Some(symbol));
        }
        if let Ok(float) = object.cast_exact::<PyFloat>()
            && self.observe(path, Observed::Real, &[float.value().to_bits() as i64])[0]
        {
            let (symbol, sym) = self.recorder.real_input(self.py, float.value())?;
            self.check(path, Check::BindReal(sym));
            let guards = &mut self.reads.borrow_mut().guards;
            guards.real_symbols = guards.real_symbols.max(sym.0 + 1);
            return Ok(Some(symbol));
        }
        Ok(None)
    }

    /// Guards the object's class, and gives what replaces it, if anything does.
    fn import_by_kind(&self, path: Path, object: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        let known = self.known;
        let class = self.read_existing(Access::TypeOf(path))?;
        let pin = |name: &str| self.pin(Access::Field(path, name.to_owned()));
        if object.is_instance_of::<PyType>() {
            // Tells a mutable class from every builtin one. What it does is guarded lookup by lookup.
            pin("__qualname__");
            if let Some(base) = self.native_base(object).filter(|base| !base.is(self.py.get_type::<PyAny>()))
                && let Some(base) = self.locate(&base)?
            {
                self.check(path, Check::Subclass(base, true));
            }
            // A namesake could have a further builtin base, and then has another constructor.
            let constructor = self.path(Access::ClassAttr(path, "__new__".to_owned()));
            if let Some(name) = self.found(constructor).and_then(|constructor| self.native_name(&constructor)) {
                self.check(constructor, Check::Native(name.to_string()));
            }
        } else if let Some(stand_in) = self.import_long_tuple(object)? {
            return Ok(Some(stand_in));
        } else if object.is_instance_of::<PyTuple>() {
            return self.import_tuple(path, object).map(Some);
        } else if is_kind(object, &known.tensor) {
            return self.import_tensor(path, object);
        } else if let Some(value) = self.import_numpy(path, object)? {
            return Ok(Some(value));
        } else if has_type(object, &known.builtin_function) || has_type(object, &known.method_wrapper) {
            return self.import_bound_native(path, object);
        } else if has_type(object, &known.mapping_proxy) {
            let mapping = self.read_existing(Access::Proxied(path))?;
            let proxy = known.mapping_proxy.call1((&mapping,))?;
            self.add_note(&proxy, Note::ProxyOf(mapping));
            return Ok(Some(proxy));
        } else if let Some(method) = self.native_name(&class).as_deref().and_then(view_method) {
            let dict = self.read_existing(Access::Proxied(self.path(Access::Field(path, "mapping".to_owned()))))?;
            return self.dict_class(&dict).call_method1(method, (self.contents(&dict)?,)).map(Some);
        } else if has_type(object, &known.pattern) {
            return Ok(pin("pattern").and(pin("flags")).map(|_| object.clone()));
        } else if let Ok(slice) = object.cast::<pyo3::types::PySlice>() {
            let parts = [self.field(slice, "start")?, self.field(slice, "stop")?, self.field(slice, "step")?];
            return class.call1(PyTuple::new(self.py, parts)?).map(Some);
        } else if self.native_name(&class).is_some_and(|name| matches!(&*name, "torch.finfo" | "torch.iinfo")) {
            return Ok(pin("dtype").map(|_| object.clone()));
        }
        Ok(None)
    }

    /// The nearest immutable class in an MRO, which decides what its instances hold.
    pub fn native_base(&self, class: &Obj<'py>) -> Option<Obj<'py>> {
        class.cast::<PyType>().ok()?.mro().iter().find(|base| self.native_name(base).is_some())
    }

    fn import_tuple(&self, path: Path, object: &Obj<'py>) -> PyResult<Obj<'py>> {
        let class = self.read_existing(Access::TypeOf(path))?;
        let real = object.cast::<PyTuple>()?;
        self.check(path, Check::Len(real.len() as u32));
        let items = (0..real.len()).map(|index| self.read_existing(Access::Index(path, index as u32)));
        let items = items.collect::<PyResult<Vec<_>>>()?;
        if real.iter().zip(&items).all(|(real, item)| real.is(item)) {
            return Ok(object.clone());
        }
        self.tuple_of_class(&class, &items)
    }

    /// A tensor that the recorder cannot take stays an opaque object, and breaks the graph only where it is used.
    fn import_tensor(&self, path: Path, tensor: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        let Some(real) = stoker_torch::TensorRef::of(tensor).filter(|real| real.is_plain()) else { return Ok(None) };
        let is_fragile = real.requires_grad() && stoker_torch::is_fragile_view(tensor)?;
        if is_fragile {
            if !self.request.departure.has_begun() && stoker_torch::is_spoilt(tensor)? {
                return Ok(None);
            }
            // It cannot be read once the view is spoilt.
            self.exists(Access::Field(path, "is_leaf".to_owned()));
        }
        let mut changing = self.observe(path, Observed::Sizes, real.sizes());
        if self.request.dynamic == Some(true) && !is_kind(tensor, &self.known.parameter) {
            changing.fill(true);
        }
        self.apply_size_marks(tensor, &mut changing);
        match self.recorder.tensor_input(tensor, &changing) {
            Err(Failure::Unsupported(_)) => Ok(None),
            input => {
                let (stand_in, id, spec) = self.recorded(input)?;
                // A plan that breaks at a write for this view's sake must not serve other tensors.
                if self.recorder.is_unwritable(id) && is_fragile {
                    self.pin(Access::FragileView(path));
                } else if self.recorder.is_unwritable(id) {
                    let base = self.path(Access::Field(path, "_base".to_owned()));
                    self.exists(Access::Field(base, "ndim".to_owned()));
                }
                let guards = &mut self.reads.borrow_mut().guards;
                for size in spec.ty.sizes.iter().chain(&spec.ty.strides) {
                    size.visit_symbols(&mut |sym| guards.int_symbols = guards.int_symbols.max(sym.0 + 1));
                }
                guards.checks.push((path, Check::Tensor(spec)));
                self.effects.builder.borrow_mut().add_input(id, path, tensor);
                Ok(Some(stand_in))
            }
        }
    }

    /// `mark_dynamic` and `mark_static` leave sets of dims on the tensor. They are hints, so they get no guard.
    fn apply_size_marks(&self, tensor: &Obj<'py>, changing: &mut [bool]) {
        let Some(attributes) = raw_instance_dict(tensor) else { return };
        let marks = [
            ("_dynamo_dynamic_indices", true),
            ("_dynamo_weak_dynamic_indices", true),
            ("_dynamo_unbacked_indices", true),
            ("_dynamo_static_indices", false),
        ];
        for (name, symbolic) in marks {
            let dims = attributes.get_item(name).and_then(|dims| dims.extract::<std::collections::HashSet<isize>>());
            for dim in dims.unwrap_or_default() {
                let dim = if dim < 0 { changing.len().wrapping_add_signed(dim) } else { dim as usize };
                if let Some(flag) = changing.get_mut(dim) {
                    *flag = symbolic;
                }
            }
        }
    }

    /// A bound C method becomes its descriptor bound to the imported `self`, as if the trace had looked it up.
    fn import_bound_native(&self, path: Path, method: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        let Some(name) = self.pin(Access::Field(path, "__name__".to_owned())) else { return Ok(None) };
        let owner = self.field(method, "__self__")?;
        let receiver = method.getattr("__self__")?;
        // A class method, as in `swish = Swish.apply`, is found among the receiver's own bases.
        let (instance, own_class) = match receiver.cast::<PyType>() {
            Ok(class) if raw_class_attr(&class.get_type(), &name.to_string()).is_none() => (self.none(), class.clone()),
            _ => (receiver.clone(), receiver.get_type()),
        };
        for class in own_class.mro() {
            let descriptor = raw_class_attr(&class, &name.to_string());
            if let Some(descriptor) = descriptor.filter(|descriptor| self.native_name(descriptor).is_some()) {
                let rebound = descriptor.call_method1("__get__", (&instance, &own_class));
                if rebound.and_then(|rebound| rebound.eq(method)).unwrap_or(false) && !owner.is_none() {
                    self.pin(Access::Field(path, "__qualname__".to_owned()));
                    return self.known.method.call1((descriptor, owner)).map(Some);
                }
            }
        }
        Ok(None)
    }
}
