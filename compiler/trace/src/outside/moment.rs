//! The program's state at the moment of a call, for a trace that goes on after the caller has.
//!
//! The eager call changes what the trace has yet to read: it fills a key-value cache, counts a step, clears gradients.
//! A trace that saw some of each would fit no call. So a caller that stops waiting first copies, shallowly, what can be
//! reached from its arguments. Whatever is left out is read as it is by then, and is guarded all the same.

use std::collections::VecDeque;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySet, PyTuple, PyType};
use rustc_hash::{FxHashMap, FxHashSet};
use stoker_guards::{MOST_ITEMS, literal_of};
use stoker_ir::guard::{Access, Path};
use stoker_torch::TensorRef;

use crate::Obj;
use crate::known::{address, has_type};
use crate::protocols::attributes::raw_instance_dict;
use crate::protocols::raw_class_attr;
use crate::tracer::Tracer;

/// Bounds the time that a copy takes, to some tens of milliseconds.
const MOST_OBJECTS: usize = 200_000;

/// What a caller leaves behind if it stops waiting.
#[derive(Default)]
pub struct Departure {
    has_begun: AtomicBool,
    moment: OnceLock<Moment>,
}

impl Departure {
    /// `inputs` are those of the call, if it may still be traced.
    pub fn begin<'py>(&self, py: Python<'py>, inputs: Option<&[Obj<'py>]>) -> PyResult<()> {
        // First, since taking the moment may let go of the GIL.
        self.has_begun.store(true, Ordering::Relaxed);
        inputs.into_iter().try_for_each(|inputs| Moment::take(py, inputs).map(|moment| _ = self.moment.set(moment)))
    }

    /// It cannot begin while another thread holds the GIL.
    pub fn has_begun(&self) -> bool {
        self.has_begun.load(Ordering::Relaxed)
    }
}

/// Both tables go by the address of an object, which they hold.
#[derive(Default)]
struct Moment {
    containers: FxHashMap<usize, (Py<PyAny>, Py<PyAny>)>,
    fields: FxHashMap<usize, (Py<PyAny>, Fields)>,
}

type Fields = Vec<(String, Option<Py<PyAny>>)>;

struct Walk<'py> {
    moment: Moment,
    queue: VecDeque<Obj<'py>>,
    met: FxHashSet<usize>,
    slots: FxHashMap<usize, Vec<String>>,
    types: Bound<'py, PyModule>,
    function: Obj<'py>,
    method: Obj<'py>,
    cell: Obj<'py>,
    deque: Obj<'py>,
    ordered_dict: Obj<'py>,
}

fn read<'py>(object: &Obj<'py>, access: Access) -> Option<Obj<'py>> {
    stoker_guards::read(object.py(), &access, &[], &|_| Some(object.clone()))
}

impl Moment {
    /// None of the program's code runs.
    fn take<'py>(py: Python<'py>, inputs: &[Obj<'py>]) -> PyResult<Moment> {
        let (types, collections) = (py.import("types")?, py.import("collections")?);
        let mut walk = Walk {
            moment: Moment::default(),
            queue: VecDeque::new(),
            met: FxHashSet::default(),
            slots: FxHashMap::default(),
            function: types.getattr("FunctionType")?,
            method: types.getattr("MethodType")?,
            cell: types.getattr("CellType")?,
            deque: collections.getattr("deque")?,
            ordered_dict: collections.getattr("OrderedDict")?,
            types,
        };
        inputs.iter().for_each(|input| walk.meet(input.clone()));
        inputs.first().map(|callee| walk.named_globals(callee)).transpose()?;
        while let Some(object) = walk.queue.pop_front() {
            walk.visit(&object)?;
        }
        Ok(walk.moment)
    }
}

impl<'py> Walk<'py> {
    fn meet(&mut self, object: Obj<'py>) {
        let is_definition = object.is_instance_of::<PyType>() || object.is_instance_of::<PyModule>();
        let is_atom = object.is_none() || crate::natives::is_scalar(&object);
        if !is_definition && !is_atom && self.met.len() < MOST_OBJECTS && self.met.insert(address(&object)) {
            self.queue.push_back(object);
        }
    }

    /// Only the globals that the called function names. The others may be large, and about to be dropped.
    fn named_globals(&mut self, callee: &Obj<'py>) -> PyResult<()> {
        if has_type(callee, &self.function) {
            let globals = callee.getattr("__globals__")?.cast_into::<PyDict>()?;
            for name in callee.getattr("__code__")?.getattr("co_names")?.try_iter()? {
                globals.get_item(name?)?.into_iter().for_each(|value| self.meet(value));
            }
        }
        Ok(())
    }

    fn visit(&mut self, object: &Obj<'py>) -> PyResult<()> {
        if let Ok(tuple) = object.cast::<PyTuple>() {
            tuple.iter().take(MOST_ITEMS).for_each(|item| self.meet(item));
        } else if let Some(tensor) = TensorRef::of(object) {
            if tensor.requires_grad() && stoker_torch::is_leaf(object)? {
                self.keep_fields(object, &["grad".to_owned()]);
            }
            // Only this thread may ask a view for its node.
            if stoker_torch::base_of(object)?.is_some() {
                self.keep_fields(object, &["grad_fn".to_owned()]);
            }
        } else if has_type(object, &self.function) {
            self.meet(object.getattr("__closure__")?);
        } else if has_type(object, &self.method) {
            self.meet(object.getattr("__self__")?);
        } else if has_type(object, &self.cell) {
            self.keep_fields(object, &["cell_contents".to_owned()]);
        } else {
            if let Some(copy) = self.copy(object)? {
                match copy.cast::<PyDict>() {
                    Ok(dict) => dict.iter().flat_map(|(key, value)| [key, value]).for_each(|item| self.meet(item)),
                    Err(_) => copy.try_iter()?.flatten().for_each(|item| self.meet(item)),
                }
                self.moment.containers.insert(address(object), (object.clone().unbind(), copy.unbind()));
            }
            let class = object.get_type();
            if stoker_cpython::native_name(&class).is_none() {
                raw_instance_dict(object).into_iter().for_each(|attributes| self.meet(attributes));
                let slots = self.slots_of(&class)?;
                self.keep_fields(object, &slots);
            }
        }
        Ok(())
    }

    fn copy(&self, container: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        let is_short = |length: usize| length <= MOST_ITEMS;
        if let Ok(list) = container.cast::<PyList>() {
            return Ok(is_short(list.len()).then(|| list.get_slice(0, list.len()).into_any()));
        }
        if container.is_exact_instance_of::<PySet>() || has_type(container, &self.deque) {
            return is_short(container.len()?).then(|| container.call_method0("copy")).transpose();
        }
        let Some(dict) = container.cast::<PyDict>().ok().filter(|dict| is_short(dict.len())) else { return Ok(None) };
        let iterates = |class: &Obj<'py>| raw_class_attr(class, "__iter__").map(|method| address(&method));
        let is_plain = || iterates(&dict.get_type()) == iterates(&dict.py().get_type::<PyDict>());
        if dict.is_exact_instance_of::<PyDict>() || dict.is_empty() || is_plain() {
            return Ok(Some(dict.copy()?.into_any()));
        }
        // Its keys are hashed again, so they must be of builtin classes.
        let entries = read(container, Access::Items(Path(0))).map_or(Ok(Vec::new()), |items| items.extract())?;
        let pairs: Vec<_> = entries.chunks(2).map(|pair: &[Obj<'py>]| (pair[0].clone(), pair[1].clone())).collect();
        let can_copy = !pairs.is_empty() && pairs.iter().all(|(key, _)| literal_of(key).is_some());
        can_copy.then(|| self.ordered_dict.call1((pairs,))).transpose()
    }

    fn slots_of(&mut self, class: &Bound<'py, PyType>) -> PyResult<Vec<String>> {
        if let Some(slots) = self.slots.get(&address(class)) {
            return Ok(slots.clone());
        }
        let (member, mut slots) = (self.types.getattr("MemberDescriptorType")?, Vec::new());
        for base in class.mro().iter().filter(|base| raw_class_attr(base, "__slots__").is_some()) {
            for pair in base.getattr("__dict__")?.call_method0("items")?.try_iter()? {
                let (name, value): (Obj<'py>, Obj<'py>) = pair?.extract()?;
                slots.extend(has_type(&value, &member).then(|| name.extract::<String>().ok()).flatten());
            }
        }
        Ok(self.slots.entry(address(class)).or_insert(slots).clone())
    }

    fn keep_fields(&mut self, owner: &Obj<'py>, names: &[String]) {
        for name in names {
            let value = read(owner, Access::Field(Path(0), name.clone()));
            value.iter().for_each(|value| self.meet(value.clone()));
            let (_, fields) =
                self.moment.fields.entry(address(owner)).or_insert_with(|| (owner.clone().unbind(), Vec::new()));
            fields.push((name.clone(), value.map(Bound::unbind)));
        }
    }
}

impl<'py> Tracer<'_, 'py> {
    /// One of the program's containers, or a copy of what it held at the call.
    pub(super) fn as_it_was(&self, container: &Obj<'py>) -> Obj<'py> {
        let kept = self.request.departure.moment.get().and_then(|moment| moment.containers.get(&address(container)));
        kept.map_or(container, |(_, copy)| copy.bind(self.py)).clone()
    }

    /// What a read would have found at the call, on the caller's thread.
    pub(super) fn find(&self, access: &Access, inputs: &[Obj<'py>]) -> Option<Obj<'py>> {
        let kept_field = |owner: &Path, name: &str| {
            let (_, fields) = self.request.departure.moment.get()?.fields.get(&address(&self.found(*owner)?))?;
            let (_, value) = fields.iter().find(|(own, _)| own == name)?;
            Some(value.as_ref().map(|value| value.bind(self.py).clone()))
        };
        let (known, container) = match access {
            Access::Field(owner, name) => (kept_field(owner, name), None),
            Access::Described(owner, descriptor) => {
                let name = self.found(*descriptor).and_then(|it| it.getattr("__name__").ok()?.extract::<String>().ok());
                (name.and_then(|name| kept_field(owner, &name)), None)
            }
            Access::Call(callee, args) => {
                let answers = |answer: &&stoker_guards::Answer| {
                    answer.args == *args && self.found(*callee).is_some_and(|it| it.eq(&answer.callee).unwrap_or(false))
                };
                let answer = self.request.answers.iter().find(answers);
                (answer.map(|answer| answer.result.as_ref().map(|result| result.bind(self.py).clone())), None)
            }
            Access::Key(parent, _) | Access::KeyAt(parent, _) | Access::Index(parent, _) | Access::Items(parent) => {
                (None, Some(*parent))
            }
            _ => (None, None),
        };
        let parent = |path| self.found(path).map(|it| if Some(path) == container { self.as_it_was(&it) } else { it });
        let read = || stoker_guards::read(self.py, access, inputs, &parent);
        known.unwrap_or_else(|| stoker_guards::beside_caller(self.request.departure.has_begun(), read))
    }
}
