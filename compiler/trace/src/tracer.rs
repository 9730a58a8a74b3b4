//! The state of one run of the interpreter, and the ways in which it stops.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering;

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::FxHashMap;
use stoker_record::{Failure, Recorder};

use crate::breaks::{self, BreakCode};
use crate::frames::code::Code;
use crate::frames::{Frame, Unwound};
use crate::known::{Known, address};
use crate::natives::callbacks::Callbacks;
use crate::natives::{ContextWrite, Locks};
use crate::outside::containers::Shadow;
use crate::outside::journal::Journal;
use crate::outside::reads::Reads;
use crate::outside::rereads::Rereads;
use crate::script::Builder;
use crate::tensors::checkpoints::Checkpointed;
use crate::tensors::functions::Joining;
use crate::tensors::gradients::Gradients;
use crate::tensors::overrides::Overrides;
use crate::tensors::wrappers::Wrappers;
use crate::{Obj, Request};

pub const INSTRUCTION_LIMIT: u64 = 5_000_000;
pub const TENSOR_CALL_LIMIT: u64 = 200_000;
pub const DEPTH_LIMIT: usize = 400;
/// Bytes of stack that one more frame may need, with the torch calls that it makes.
pub const STACK_RESERVE: usize = 256 << 10;

/// Counts the instructions at which the graph could be broken. Equal inputs give equal counts in every run.
pub type Mark = u64;

/// Why a run stopped. While one is set, errors unwind past every handler of the traced code.
pub enum Halt {
    /// Break at `at`, or by default as near the trouble as is useful.
    Break {
        code: &'static BreakCode,
        detail: String,
        at: Option<Mark>,
    },
    /// Leave the whole entry to eager.
    Eager {
        code: &'static BreakCode,
        detail: String,
    },
    /// This run has reached the mark at which it was told to stop.
    Arrived,
    /// The backward of a Function cannot join its graph after all, so the trace must start again.
    Unjoined,
    /// The checkpoints up to this mark repeat themselves. Trying that has spoilt this run.
    Trusted(Mark),
    Fault(String),
}

/// The arguments of a call.
#[derive(Clone, Default)]
pub struct Args<'py> {
    pub positional: Vec<Obj<'py>>,
    pub keywords: Vec<(String, Obj<'py>)>,
}

impl<'py> Args<'py> {
    pub fn of(positional: &[&Obj<'py>]) -> Self {
        Args { positional: positional.iter().map(|&value| value.clone()).collect(), keywords: Vec::new() }
    }

    pub fn after(mut self, first: &Obj<'py>) -> Self {
        self.positional.insert(0, first.clone());
        self
    }

    pub fn values(&self) -> impl Iterator<Item = &Obj<'py>> {
        self.positional.iter().chain(self.keywords.iter().map(|(_, value)| value))
    }

    pub fn try_map(&self, mut map: impl FnMut(&Obj<'py>) -> PyResult<Obj<'py>>) -> PyResult<Self> {
        let positional = self.positional.iter().map(&mut map).collect::<PyResult<_>>()?;
        let keywords = self.keywords.iter().map(|(name, value)| Ok((name.clone(), map(value)?)));
        Ok(Args { positional, keywords: keywords.collect::<PyResult<_>>()? })
    }

    pub fn to_python(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyTuple>, Option<Bound<'py, PyDict>>)> {
        let positional = PyTuple::new(py, &self.positional)?;
        if self.keywords.is_empty() {
            return Ok((positional, None));
        }
        let keywords = PyDict::new(py);
        for (name, value) in &self.keywords {
            keywords.set_item(name, value)?;
        }
        Ok((positional, Some(keywords)))
    }

    /// Really calls `callee`.
    pub fn apply(&self, callee: &Obj<'py>) -> PyResult<Obj<'py>> {
        let (positional, keywords) = self.to_python(callee.py())?;
        callee.call(positional, keywords.as_ref())
    }
}

/// What is known of a fresh object beyond its contents.
pub enum Note<'py> {
    /// A shadow or a callback, which stands for this value.
    StandsFor(Obj<'py>),
    /// A stand-in for a tensor that the traced code made, with its class and the dict of its Python attributes.
    Tensor { class: Obj<'py>, attributes: Obj<'py> },
    /// One of the program's iterators, with a fresh one that is advanced in its place.
    Follower(Obj<'py>),
    /// It was made by this call, and can be made so again.
    MadeBy(Obj<'py>, Args<'py>),
    /// A code object: this constant of this function.
    ConstantOf(Obj<'py>, u32),
    /// A mapping proxy of this mapping.
    ProxyOf(Obj<'py>),
    /// An int that is this object's `id`.
    IdOf(Obj<'py>),
    /// An iterator that this method made over a dict, or over a view of one.
    Walks { method: Obj<'py>, source: Obj<'py>, born: Mark },
    /// A container that a memoised function returned, which eager would hand to later calls too.
    Memoised,
    /// It may be impossible to rebuild. If so, the graph breaks at this mark, before it was made.
    Born(Mark),
}

/// A table by address, which holds each object so that its address is not reused.
type ByIdentity<'py, T> = RefCell<FxHashMap<usize, (Obj<'py>, T)>>;

pub struct Tracer<'a, 'py> {
    pub py: Python<'py>,
    pub request: &'a Request,
    pub known: &'a Known<'py>,
    pub recorder: &'a Recorder,
    pub joining: &'a Joining,
    pub reads: RefCell<Reads<'py>>,
    pub heap: Heap<'py>,
    pub effects: Effects<'py>,
    pub torch: TorchState<'py>,
    pub stack: Stack<'py>,
    pub progress: Progress,
}

/// What is known of the objects that the traced code has met or made.
#[derive(Default)]
pub struct Heap<'py> {
    pub shadows: RefCell<FxHashMap<usize, Shadow<'py>>>,
    pub callbacks: RefCell<Callbacks<'py>>,
    pub codes: RefCell<FxHashMap<usize, Rc<Code<'py>>>>,
    pub native_names: ByIdentity<'py, Option<Rc<str>>>,
    pub notes: ByIdentity<'py, Rc<Note<'py>>>,
}

/// What the traced code has done to the program, which the script must do for real.
#[derive(Default)]
pub struct Effects<'py> {
    pub journal: RefCell<Journal<'py>>,
    pub builder: RefCell<Builder<'py>>,
    pub context_writes: RefCell<Vec<ContextWrite<'py>>>,
    pub locks: RefCell<Locks<'py>>,
    /// The profiler's ranges that have been entered and not left, each with its `__enter__`.
    pub ranges: RefCell<Vec<(Obj<'py>, Obj<'py>)>>,
    /// Something has happened that a rerun in eager would repeat.
    pub committed: Cell<bool>,
}

/// The parts of torch's state that the interpreter follows, and the recorder does not.
#[derive(Default)]
pub struct TorchState<'py> {
    pub overrides: RefCell<Overrides<'py>>,
    pub gradients: RefCell<Gradients<'py>>,
    pub wrappers: RefCell<Wrappers<'py>>,
    /// That of the innermost open checkpoint.
    pub policy: RefCell<Option<Obj<'py>>>,
    pub checkpoints: RefCell<Vec<Checkpointed<'py>>>,
    /// What a checkpoint has asked of torch so far, while one is open.
    pub transcript: RefCell<Option<Vec<Obj<'py>>>>,
    pub rereads: RefCell<Rereads<'py>>,
    /// Set while the backward of a Function is traced for joining: whether the innermost frame is the user's.
    pub in_joined_backward: Cell<Option<bool>>,
    /// The attention backends that the traced code has turned on or off, by name.
    pub attention_backends: RefCell<FxHashMap<String, bool>>,
    /// Some tensor shares memory with an array, which the recorder cannot see.
    pub shares_memory_with_numpy: Cell<bool>,
    pub has_asked_about_gpus: Cell<bool>,
}

/// The calls that are under way, and how they are being left.
#[derive(Default)]
pub struct Stack<'py> {
    /// The function and line of each, outermost first.
    pub callers: RefCell<Vec<(Obj<'py>, u32)>>,
    pub depth: Cell<usize>,
    /// The exception that the innermost open `except` block is handling.
    pub handling: RefCell<Option<Obj<'py>>>,
    pub halt: RefCell<Option<Halt>>,
    /// The frames that a halt or the latest exception has passed through, innermost first.
    pub unwound: RefCell<Vec<Unwound>>,
    /// The same frames themselves, after [`Halt::Arrived`].
    pub suspended: RefCell<Vec<Frame<'py>>>,
}

/// How far the run has come, and may go.
#[derive(Default)]
pub struct Progress {
    pub mark: Cell<Mark>,
    pub stop_at: Option<Mark>,
    /// An earlier run has tried the checkpoints up to here.
    pub trusted_until: Mark,
    pub tensor_calls: Cell<u64>,
    /// The script is written, and only backwards are still to be recorded.
    pub has_ended: Cell<bool>,
    instructions: Cell<u64>,
}

impl<'a, 'py> Tracer<'a, 'py> {
    pub fn new(
        request: &'a Request,
        known: &'a Known<'py>,
        recorder: &'a Recorder,
        joining: &'a Joining,
        stop_at: Option<Mark>,
        trusted_until: Mark,
    ) -> Self {
        let py = known.builtins.py();
        Tracer {
            py,
            request,
            known,
            recorder,
            joining,
            reads: RefCell::new(Reads::new(request.inputs.iter().map(|input| input.bind(py).clone()).collect())),
            heap: Heap::default(),
            effects: Effects::default(),
            torch: TorchState::default(),
            stack: Stack::default(),
            progress: Progress { stop_at, trusted_until, ..Progress::default() },
        }
    }

    /// Stops the run. The error carries nothing: it only unwinds, through C code too.
    pub fn stop(&self, halt: Halt) -> PyErr {
        let mut current = self.stack.halt.borrow_mut();
        if current.is_none() {
            *current = Some(halt);
            self.stack.unwound.borrow_mut().clear();
        }
        PyBaseException::new_err("stoker stopped tracing")
    }

    pub fn halted(&self) -> bool {
        self.stack.halt.borrow().is_some()
    }

    pub fn unsupported(&self, code: &'static BreakCode, detail: impl Into<String>) -> PyErr {
        self.stop(Halt::Break { code, detail: detail.into(), at: None })
    }

    /// For an exception whose exact text only eager can give.
    pub fn raises(&self, detail: impl Into<String>) -> PyErr {
        self.stop(Halt::Eager { code: breaks::RAISES, detail: self.blanked(detail.into()) })
    }

    pub fn fault(&self, detail: impl Into<String>) -> PyErr {
        self.stop(Halt::Fault(detail.into()))
    }

    pub fn recorded<T>(&self, result: Result<T, Failure>) -> PyResult<T> {
        result.map_err(|failure| match failure {
            Failure::Unsupported(detail) => self.unsupported(breaks::TENSOR_OPERATION, detail),
            Failure::DataDependent(detail) => self.unsupported(breaks::DATA_DEPENDENT, detail),
            Failure::NeedsCallOut => {
                self.unsupported(breaks::TENSOR_OPERATION, "a custom operator is called indirectly")
            }
            Failure::Raised(error) => self.raises(error.to_string()),
            Failure::Fault(detail) => self.fault(detail),
        })
    }

    /// Counts one instruction, and now and then lets other threads have the GIL.
    pub fn tick(&self) -> PyResult<()> {
        let count = self.progress.instructions.get() + 1;
        self.progress.instructions.set(count);
        if !count.is_multiple_of(64) {
            return Ok(());
        }
        if self.request.cancel.load(Ordering::Relaxed) {
            return Err(self.fault("the trace was cancelled"));
        }
        if count > INSTRUCTION_LIMIT {
            return Err(self.over_limit(format!("more than {INSTRUCTION_LIMIT} instructions")));
        }
        stoker_process::pace::give_way(|rest| self.py.detach(rest));
        Ok(())
    }

    pub fn over_limit(&self, detail: String) -> PyErr {
        self.stop(Halt::Eager { code: breaks::LIMIT, detail })
    }

    pub fn add_note(&self, object: &Obj<'py>, note: Note<'py>) {
        self.heap.notes.borrow_mut().entry(address(object)).or_insert_with(|| (object.clone(), Rc::new(note)));
    }

    pub fn note(&self, object: &Obj<'py>) -> Option<Rc<Note<'py>>> {
        self.heap.notes.borrow().get(&address(object)).map(|(_, note)| note.clone())
    }

    pub fn note_birth(&self, object: &Obj<'py>) {
        self.add_note(object, Note::Born(self.progress.mark.get()));
    }

    /// The name that pins a C function, C descriptor or immutable type.
    pub fn native_name(&self, object: &Obj<'py>) -> Option<Rc<str>> {
        let mut names = self.heap.native_names.borrow_mut();
        let name = || (object.clone(), stoker_cpython::native_name(object).map(Rc::from));
        names.entry(address(object)).or_insert_with(name).1.clone()
    }

    pub fn none(&self) -> Obj<'py> {
        self.py.None().into_bound(self.py)
    }

    pub fn boolean(&self, value: bool) -> Obj<'py> {
        pyo3::types::PyBool::new(self.py, value).to_owned().into_any()
    }

    pub fn text(&self, value: &str) -> Obj<'py> {
        pyo3::types::PyString::new(self.py, value).into_any()
    }

    pub fn int(&self, value: usize) -> Obj<'py> {
        pyo3::types::PyInt::new(self.py, value).into_any()
    }

    pub fn tuple(&self, items: &[Obj<'py>]) -> PyResult<Obj<'py>> {
        Ok(PyTuple::new(self.py, items)?.into_any())
    }

    pub fn list(&self, items: &[Obj<'py>]) -> PyResult<Obj<'py>> {
        Ok(pyo3::types::PyList::new(self.py, items)?.into_any())
    }

    /// The name of a value's class, for messages.
    pub fn class_name(&self, value: &Obj<'py>) -> String {
        let class = self.type_of(value).ok().and_then(|class| class.cast_into::<pyo3::types::PyType>().ok());
        class.and_then(|class| class.name().ok()).map_or_else(|| "object".to_owned(), |name| name.to_string())
    }
}
