//! Makes values safe to hand to C code: guarded as deeply as it will look, and unable to call back unseen.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyFloat, PyFrozenSet, PyInt, PySet, PySlice, PyString, PyTuple, PyType};
use stoker_cpython::instr::CompareOp;

use super::NativeCall;
use super::callbacks::Answer;
use super::signatures::{Signature, Use};
use crate::known::has_type;
use crate::outside::texts::is_text;
use crate::protocols::attributes::raw_instance_dict;
use crate::protocols::raw_class_attr;
use crate::tracer::{Args, Note, Tracer};
use crate::{Obj, breaks};

/// Containers nested deeper are taken to hold themselves.
const NESTING_LIMIT: usize = 64;

/// How many earlier keys with its hash a new key is compared with, besides the latest.
const COLLISION_LIMIT: usize = 16;

/// C types whose instances hold only values that are plain themselves.
const PLAIN_TYPES: [&str; 6] =
    ["re.Pattern", "re.Match", "torch.finfo", "torch.iinfo", "builtins.range", "builtins.str"];

/// Decides about a value that is neither a literal nor a builtin container.
pub type Otherwise<'a, 'py> = &'a dyn Fn(&Obj<'py>) -> PyResult<Option<Obj<'py>>>;

pub fn is_scalar(value: &Obj<'_>) -> bool {
    value.is_instance_of::<PyInt>()
        || value.is_instance_of::<PyString>()
        || value.is_instance_of::<PyFloat>()
        || value.is_instance_of::<PyBytes>()
}

/// A set has no hash, but another set looks it up as the equal frozenset.
fn usage_of(call: &NativeCall<'_, '_>, usual: Use, value: &Obj<'_>) -> Use {
    let looks_up = call.owner.ends_with("set") && matches!(call.method, "__contains__" | "remove" | "discard");
    if usual == Use::Key && looks_up && value.is_exact_instance_of::<PySet>() { Use::Contents } else { usual }
}

impl<'py> Tracer<'_, 'py> {
    pub(super) fn run_with_signature(&self, call: &NativeCall<'_, 'py>, signature: &Signature) -> PyResult<Obj<'py>> {
        let (mut prepared, mut has_drained) = (Args::default(), false);
        let fails_half_way = || self.unsupported(breaks::SIDE_EFFECT, format!("{} fails half way", call.method));
        // C code checks its arguments in an order of its own, and may never have asked for what preparing them did.
        let at_first = self.activity();
        let has_acted = || self.activity() != at_first;
        for (position, value) in call.args.positional.iter().enumerate() {
            let (usage, before) = (usage_of(call, signature.positional(position), value), self.activity());
            let follows_action = before != at_first;
            self.refuse_what_differs(call, usage, value)?;
            // A container that is extended by itself must see that it is the same one, or it never ends.
            let is_receiver = position > 0 && usage == Use::Iterable && value.is(&call.args.positional[0]);
            has_drained |= usage == Use::Keys && self.special(value, "__next__")?.is_some();
            let ready = if is_receiver { self.contents(value) } else { self.prepare(usage, value) };
            // C code takes such items one by one, and all before the bad one would have left their mark.
            let leaves_marks = signature.positional(0) == Use::Changed || has_drained;
            let has_more = position + 1 < call.args.positional.len() || !call.args.keywords.is_empty();
            if ready.is_err() && (has_acted() || usage == Use::Keys && leaves_marks) {
                return Err(fails_half_way());
            }
            if usage == Use::Index && follows_action && before != self.activity() {
                return Err(self.opaque(value));
            }
            // Which of two bad arguments raises is for the C code to say.
            let is_wrong_type = ready.as_ref().is_err_and(|error| error.is_instance_of::<PyTypeError>(self.py));
            // These two do something of their own about a bad argument.
            let reacts = call.owner == "itertools.islice" || call.method == "__init__";
            if usage == Use::Iterable && has_more && is_wrong_type || reacts && ready.is_err() {
                return Err(self.opaque(value));
            }
            prepared.positional.push(ready?);
        }
        for (name, value) in &call.args.keywords {
            prepared.keywords.push((name.clone(), self.prepare(signature.keyword(name), value)?));
        }
        let shows_preparing = has_drained || has_acted();
        if shows_preparing
            && matches!(call.method, "issuperset" | "issubset" | "isdisjoint" | "intersection" | "intersection_update")
        {
            return Err(self.unsupported(breaks::SIDE_EFFECT, format!("{} may stop half way", call.method)));
        }
        let result =
            prepared.apply(call.callee).map_err(|error| if shows_preparing { fails_half_way() } else { error })?;
        if signature.positional(0) == Use::Changed
            && prepared.positional.first().is_some_and(|shadow| shadow.is(&result))
        {
            return Ok(call.args.positional[0].clone());
        }
        if matches!(call.method, "keys" | "values" | "items" | "__class_getitem__")
            || call.owner == "types.GenericAlias"
        {
            self.add_note(&result, Note::MadeBy(call.callee.clone(), call.args.clone()));
        } else if matches!(call.method, "__iter__" | "__reversed__") && call.owner.to_lowercase().contains("dict") {
            let (method, source) = (call.callee.clone(), call.args.positional[0].clone());
            self.add_note(&result, Note::Walks { method, source, born: self.progress.mark.get() });
        } else if matches!(call.method, "__new__" | "__iter__" | "__reversed__")
            || matches!(call.owner, "re.Pattern" | "_functools")
        {
            self.note_birth(&result);
        }
        Ok(result)
    }

    /// Differs after anything that the program could notice.
    fn activity(&self) -> (u64, u64, usize) {
        (self.progress.tensor_calls.get(), self.write_count(), self.effects.journal.borrow().effects.len())
    }

    /// Refuses an argument that this function would treat otherwise than its prepared form.
    fn refuse_what_differs(&self, call: &NativeCall<'_, 'py>, usage: Use, value: &Obj<'py>) -> PyResult<()> {
        let is_set = value.is_instance_of::<PySet>() || value.is_instance_of::<PyFrozenSet>();
        let makes_list = matches!(call.owner, "builtins.list" | "builtins.tuple")
            || ["product", "permutations", "combinations"].iter().any(|name| call.owner.contains(name));
        match usage {
            _ if matches!(call.owner, "math" | "cmath" | "builtins.reversed") => self.refuse_overridden_contents(value),
            Use::Keys if is_set => self.refuse_overridden_contents(value),
            Use::Keys if call.method == "join" => self.vet_length(value),
            Use::Iterable if makes_list => self.vet_length(value),
            Use::Key if is_set && call.owner.ends_with("set") && self.native_name(&value.get_type()).is_none() => {
                Err(self.opaque(value))
            }
            _ => Ok(()),
        }
    }

    /// CPython asks an iterable for its length before it makes a list of it. The trace does not, so that must not show.
    fn vet_length(&self, value: &Obj<'py>) -> PyResult<()> {
        if !self.class_attr(&value.get_type(), "__len__")?.is_some_and(|it| has_type(&it, &self.known.function))
            || self.is_tensor(value)
        {
            return Ok(());
        }
        let before = self.activity();
        let length = self.call(&self.known.builtin("len")?, Args::of(&[value]));
        let is_ignored = length.as_ref().err().is_none_or(|error| error.is_instance_of::<PyTypeError>(self.py));
        if is_ignored && before == self.activity() { Ok(()) } else { Err(self.opaque(value)) }
    }

    fn prepare(&self, usage: Use, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        if usage != Use::Held {
            self.look_at(value);
            self.refuse_long_tuple(value)?;
        }
        match usage {
            Use::Held => Ok(value.clone()),
            Use::Plain => self.plain(value),
            Use::Value => self.base_value(value),
            Use::Contents => self.contents(value),
            Use::Changed => self.contents_to_change(value),
            Use::Fresh if self.outside(value).is_none() => Ok(value.clone()),
            Use::Fresh => Err(self.opaque(value)),
            Use::Scalar => self.scalar(value),
            Use::ScalarOrCount => match self.scalar(value)? {
                bare if bare.is_exact_instance_of::<PyAny>() && self.special(value, "__index__")?.is_some() => {
                    Err(self.opaque(value))
                }
                scalar => Ok(scalar),
            },
            Use::TextParts if value.is_instance_of::<PyTuple>() => {
                self.for_formatting(&self.tuple(&value.cast::<PyTuple>()?.iter().collect::<Vec<_>>())?)
            }
            // Its stand-in would pass for a mapping, which `%` may leave unused.
            Use::TextParts if !self.is_mapping_for_percent(value)? => {
                self.for_formatting(&self.tuple(std::slice::from_ref(value))?)
            }
            Use::Text | Use::TextParts => self.for_formatting(value),
            Use::Index => self.index(value),
            Use::Iterable => self.iterator_for_c(value),
            Use::LaterIterable => self.iterable_for_c(value),
            Use::Key => self.key(value),
            Use::Keys if value.is_instance_of::<PySet>() || value.is_instance_of::<PyFrozenSet>() => {
                self.contents(value)
            }
            Use::Keys => {
                self.list(&self.collect(value)?.iter().map(|item| self.key(item)).collect::<PyResult<Vec<_>>>()?)
            }
            Use::PredicateOrNone if value.is_none() => self.callback(&self.known.builtin("bool")?, Answer::Truth),
            Use::PlainCallback if value.is_none() || value.is_instance_of::<PyString>() => self.plain(value),
            Use::Callback => self.callback(value, Answer::Any),
            Use::Predicate | Use::PredicateOrNone => self.callback(value, Answer::Truth),
            Use::PlainCallback => self.callback(value, Answer::Plain),
        }
    }

    /// C code may read a subclass of a builtin with or without its methods, so these must be the builtin's own.
    pub fn refuse_overridden_contents(&self, value: &Obj<'py>) -> PyResult<()> {
        let class = value.get_type();
        let is_builtin = is_scalar(value) || value.is_instance_of::<PyTuple>() || self.is_container(value);
        if !is_builtin || self.native_name(&class).is_some() {
            return Ok(());
        }
        for name in ["__iter__", "__len__", "__getitem__", "__float__", "__int__", "__index__"] {
            if self.class_attr(&class, name)?.is_some_and(|method| self.native_name(&method).is_none()) {
                return Err(self.opaque(value));
            }
        }
        Ok(())
    }

    pub fn opaque(&self, value: &Obj<'py>) -> PyErr {
        let code = if self.is_tensor(value) { breaks::DATA_DEPENDENT } else { breaks::OPAQUE_VALUE };
        self.unsupported(code, format!("C code would look into a {}", self.class_name(value)))
    }

    /// Whether CPython can compare or print a value without meeting a symbol or the program's code.
    pub fn is_plain(&self, value: &Obj<'py>) -> PyResult<bool> {
        Ok(self.plain_copy(value, 0, &|_| Ok(None))?.is_some())
    }

    /// An equal value made of literals and builtin containers alone. Symbols are specialised.
    pub fn plain(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        let specialised = |other: &Obj<'py>| match self.is_symbolic_number(other) {
            true => self.concrete(other).map(Some),
            false => Err(self.opaque(other)),
        };
        self.plain_copy(value, 0, &specialised)?.ok_or_else(|| self.opaque(value))
    }

    /// Copies builtin containers all the way down. Gives `None` if `otherwise` does for any part.
    pub fn plain_copy(
        &self,
        value: &Obj<'py>,
        depth: usize,
        otherwise: Otherwise<'_, 'py>,
    ) -> PyResult<Option<Obj<'py>>> {
        let class = value.get_type().into_any();
        if depth >= NESTING_LIMIT {
            return Err(self.opaque(value));
        }
        let Some(class_name) = self.native_name(&class) else { return otherwise(value) };
        let copies = |items: Obj<'py>| {
            let copies = items.try_iter()?.map(|item| self.plain_copy(&item?, depth + 1, otherwise));
            copies.collect::<PyResult<Option<Vec<_>>>>()?.map(|copies| self.tuple(&copies)).transpose()
        };
        let readable = self.outside(value).is_none() || self.is_container(value);
        let parts = match &*class_name {
            "builtins.list" | "builtins.tuple" | "torch.Size" => copies(self.contents(value)?)?,
            "builtins.dict" | "collections.OrderedDict" => copies(self.listed_contents(&self.contents(value)?)?)?,
            "builtins.slice" => {
                let parts =
                    copies(self.tuple(&[value.getattr("start")?, value.getattr("stop")?, value.getattr("step")?])?)?;
                return parts.map(|parts| class.call1(parts.cast_into::<PyTuple>()?)).transpose();
            }
            // These keep their own order, and hold nothing that would have to be replaced.
            "builtins.set" | "builtins.frozenset" | "builtins.dict_keys" | "builtins.odict_keys" if readable => {
                let contents = self.contents(value)?;
                return Ok(copies(contents.clone())?.map(|_| contents));
            }
            _ if stoker_guards::literal_of(value).is_some() => {
                return self.pin_if_id(value).map(|()| Some(self.look_at(value)));
            }
            "builtins.bytearray" if readable => Some(value.clone()),
            name if PLAIN_TYPES.contains(&name) && readable => return Ok(Some(value.clone())),
            _ if readable && self.is_numpy_constant(value) => return Ok(Some(value.clone())),
            _ if self.native_name(value).is_some() => return Ok(Some(value.clone())),
            _ => return otherwise(value),
        };
        parts.map(|parts| class.call1((parts,))).transpose()
    }

    /// C has a slot for mappings and one for sequences, which Python both calls `__getitem__`.
    fn is_mapping_for_percent(&self, value: &Obj<'py>) -> PyResult<bool> {
        let class = value.get_type();
        let is_binary = class.is_subclass_of::<PyBytes>()? || class.is_subclass_of::<PyByteArray>()?;
        // Those are mappings for a string's `%` alone.
        if is_binary && self.native_name(&class).is_none() {
            return Err(self.opaque(value));
        }
        let is_sequence = class.is(&self.known.deque) || class.is_subclass_of::<PyString>()?;
        Ok(self.special(value, "__getitem__")?.is_some() && !is_sequence)
    }

    /// As [`Self::plain`], but an instance of a subclass of a number or string gives its builtin value.
    pub fn base_value(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        let class = value.get_type();
        match self.native_base(&class).filter(|base| is_scalar(value) && !base.is(&class)) {
            Some(base) => base.call_method1("__getnewargs__", (self.scalar(value)?,))?.get_item(0),
            None => self.plain(value),
        }
    }

    /// An operand of a number's or string's own method. Objects of other kinds only make it decline.
    fn scalar(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        if is_scalar(value) {
            self.pin_if_id(value)?;
            if let Some(path) = self.outside(value) {
                self.pin(self.reading_method(path, "__getnewargs__", Vec::new())).ok_or_else(|| self.opaque(value))?;
            }
            self.look_at(value);
            return Ok(value.clone());
        }
        if value.is_exact_instance_of::<PySlice>() || value.is_exact_instance_of::<PyTuple>() {
            return self.plain_copy(value, 0, &|item| self.scalar(item).map(Some))?.ok_or_else(|| self.opaque(value));
        }
        if self.is_symbolic_number(value) || self.is_plain_atom(value)? {
            return self.concrete(value);
        }
        if value.is_instance_of::<PyByteArray>() {
            return Err(self.opaque(value));
        }
        // A bare object has no `__index__` for C code to call, and is declined in the same way.
        self.py.get_type::<PyAny>().call0()
    }

    fn is_plain_atom(&self, value: &Obj<'py>) -> PyResult<bool> {
        Ok(!self.is_container(value) && self.is_plain(value)?)
    }

    /// A value used as an index, a slice or a count.
    pub fn index(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        if value.is_exact_instance_of::<PyInt>() || value.is_none() {
            return Ok(value.clone());
        }
        if value.is_instance_of::<PyInt>() {
            return self.py.get_type::<PyInt>().call_method1("__index__", (self.scalar(value)?,));
        }
        if value.is_instance_of::<PySlice>() {
            let part = |name: &str| self.index(&value.getattr(name)?);
            return value.get_type().call1((part("start")?, part("stop")?, part("step")?));
        }
        match self.special(value, "__index__")? {
            Some(method) => self.concrete(&self.call(&method, Args::default())?),
            None => self.plain(value),
        }
    }

    /// A value that CPython may hash and compare, as a dict or a set does.
    ///
    /// Where `__hash__` or `__eq__` is written in Python, it is interpreted first. That guards what it reads
    /// and shows that it changes nothing, so the container can then be allowed to call it.
    pub fn key(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        if is_text(value) {
            return Ok(self.look_at(value));
        }
        self.refuse_long_tuple(value)?;
        let value = self.concrete(value)?;
        if value.is_exact_instance_of::<PyInt>() {
            return self.note_int_key(&value).map(|()| value);
        }
        self.effects.journal.borrow_mut().int_keys.hashing += 1;
        let key = self.vet_key(&value);
        self.effects.journal.borrow_mut().int_keys.hashing -= 1;
        key
    }

    fn vet_key(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        let class = self.type_of(value)?;
        let Some(hash) = self.class_attr(&class, "__hash__")?.filter(|hash| !hash.is_none()) else {
            return Err(PyTypeError::new_err(format!("unhashable type: '{}'", self.class_name(value))));
        };
        match self.native_name(&hash).as_deref() {
            Some("builtins.tuple.__hash__" | "torch.Size.__hash__") => return self.tuple_key(value),
            Some("builtins.frozenset.__hash__") => return self.contents(value),
            Some("builtins.int.__hash__" | "builtins.str.__hash__" | "builtins.float.__hash__") => {
                _ = self.scalar(value)?
            }
            Some("builtins.object.__hash__") => {}
            Some("weakref.ReferenceType.__hash__") => {
                let target = self.referent(value)?;
                if target.is_none() {
                    return Err(self.opaque(value));
                }
                self.key(&target)?;
                return Ok(value.clone());
            }
            Some(_) if self.outside(value).is_none() => {}
            Some(_) => return Err(self.opaque(value)),
            // An operator hashes the C function that it wraps, and is equal only to itself.
            None if has_type(&hash, &self.known.function) && hash.getattr("__module__")?.eq("torch._ops")? => {}
            None => {
                self.vet(value, || self.call(&hash, Args::of(&[value])))?;
                // The real method meets any symbol that the object holds, and fails on it.
                value.hash().map_err(|_| self.opaque(value))?;
            }
        }
        match self.class_attr(&class, "__eq__")?.filter(|method| has_type(method, &self.known.function)) {
            Some(equality) => self.vet_equality(&equality, value)?,
            None => self.rely_on_identity(value),
        }
        Ok(value.clone())
    }

    /// Interprets a method of `key` that is then to run for real, and so may change nothing.
    fn vet<T>(&self, key: &Obj<'py>, interpret: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let before = self.activity();
        let answer = interpret()?;
        if before != self.activity() {
            return Err(self
                .unsupported(breaks::SIDE_EFFECT, format!("hashing a {} does more than read", self.class_name(key))));
        }
        Ok(answer)
    }

    /// Interprets the comparisons that a container could make between this key and those seen before.
    fn vet_equality(&self, equality: &Obj<'py>, key: &Obj<'py>) -> PyResult<()> {
        if raw_instance_dict(key).is_some_and(|attributes| self.was_changed(&attributes)) {
            return Err(
                self.unsupported(breaks::SIDE_EFFECT, format!("a {} is hashed after a write", self.class_name(key)))
            );
        }
        // A container may make none of these comparisons, so an error in one is not the program's.
        self.vet(key, || self.call(equality, Args::of(&[key, key]))).map_err(|_| self.opaque(key))?;
        let hash = key.hash()?;
        let colliding = self.effects.journal.borrow().keys.get(&hash).cloned().unwrap_or_default();
        if colliding.iter().any(|earlier| earlier.is(key)) {
            return Ok(());
        }
        for earlier in &colliding {
            let is_equal = self
                .vet(key, || self.truth(&self.compare(CompareOp::Eq, earlier, key)?))
                .map_err(|_| self.opaque(key))?;
            if earlier.eq(key).ok() != Some(is_equal) {
                return Err(self.opaque(key));
            }
        }
        let mut journal = self.effects.journal.borrow_mut();
        let keys = journal.keys.entry(hash).or_default();
        // A loop that makes the same key at every turn would otherwise take quadratic time.
        keys.truncate(COLLISION_LIMIT);
        keys.push(key.clone());
        Ok(())
    }

    fn tuple_key(&self, tuple: &Obj<'py>) -> PyResult<Obj<'py>> {
        let items = tuple.cast::<PyTuple>()?;
        let keys = items.iter().map(|item| self.key(&item)).collect::<PyResult<Vec<_>>>()?;
        if items.iter().zip(&keys).all(|(item, key)| item.is(key)) {
            Ok(tuple.clone())
        } else {
            self.tuple_of_class(&tuple.get_type(), &keys)
        }
    }

    /// An instance of a tuple class, made without running any `__new__` that is written in Python.
    pub fn tuple_of_class(&self, class: &Obj<'py>, items: &[Obj<'py>]) -> PyResult<Obj<'py>> {
        self.c_constructor_owner(class)?.call_method1("__new__", (class, self.tuple(items)?))
    }

    /// The first class in an MRO that has a `__new__` written in C.
    pub fn c_constructor_owner(&self, class: &Obj<'py>) -> PyResult<Obj<'py>> {
        let mro = class.cast::<PyType>()?.mro();
        let constructors = mro.iter().filter_map(|base| raw_class_attr(&base, "__new__"));
        let in_c = constructors.filter(|constructor| has_type(constructor, &self.known.builtin_function));
        let owners = in_c.map(|constructor| constructor.getattr("__self__")).collect::<PyResult<Vec<_>>>()?;
        // A mixin that comes before the C base leads only to `object`.
        Ok(owners
            .into_iter()
            .find(|owner| !owner.is(self.py.get_type::<PyAny>()))
            .unwrap_or_else(|| self.py.get_type::<PyAny>().into_any()))
    }
}
