//! The interpreter's side of the recorder.

mod calls;
mod functions;
mod gradients;
mod subclasses;
mod transforms;

use std::cell::{Cell, RefCell};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use stoker_ir::guard::TensorSpec;
use stoker_ir::{Real, RealSym, Sym, TensorType};
use stoker_torch::{Entered, State, TensorRef};

use crate::arguments::{Operand, type_of};
use crate::checkpoints::Draws;
use crate::numbers::{self, Number, Scope, Symbols, from_python, not, to_python};
use crate::renumber::{Renumberer, drop_unused_inputs};
use crate::roles::Roles;
use crate::segments::{Handles, Tracking, add_input};
use crate::session::Session;
use crate::tape::Tape;
use crate::torch::Context;
use crate::{Failure, Obj, Recording, Symbolic, TensorId, finish, layout, unsupported};

pub use functions::Applied;

/// Eager raises at each later use of such a view. A graph would miss a use that no result depends on.
const FRAGILE: &str = "a write to the memory of a view that was made by a custom function, or as one of several";

pub struct Recorder {
    pub(crate) session: Py<Session>,
    roles: &'static Roles,
    handles: RefCell<Handles>,
    /// How often the trace has entered autocast without leaving it.
    autocast_depth: Cell<i64>,
    /// Inference modes that the trace has entered. Each restores an earlier state when it is left or freed.
    open_modes: RefCell<Vec<Py<PyAny>>>,
    /// Until then no tensor is a transform's wrapper.
    has_transformed: Cell<bool>,
    /// The current call is made below autograd, as inference mode makes it.
    keeps_composites: Cell<bool>,
    /// Code has asked about inference mode, or made a switch that acts otherwise in it.
    minds_inference: Cell<bool>,
    /// Why the caller's views are not to be written.
    spares_views: Cell<Option<&'static str>>,
    _state: Entered,
}

impl Recorder {
    /// Gives this thread the caller's state until the recorder is dropped.
    pub fn start(py: Python<'_>, state: &State) -> PyResult<Recorder> {
        let entered = state.enter(py)?;
        let session = Session::new(py, state)?;
        // A write through a view is then differentiated through the same views, not through `as_strided`.
        let native = session.get().torch.native.bind(py);
        let no_overrides = Context::enter(native.call_method0("DisableTorchFunction")?)?;
        native.call_method1("_set_view_replay_enabled", (true,))?;
        drop(no_overrides);
        Ok(Recorder {
            session: session.unbind(),
            roles: Roles::get(py)?,
            handles: RefCell::default(),
            autocast_depth: Cell::new(0),
            open_modes: RefCell::default(),
            has_transformed: Cell::new(false),
            keeps_composites: Cell::new(false),
            minds_inference: Cell::new(false),
            spares_views: Cell::new(None),
            _state: entered,
        })
    }

    fn symbols(&self) -> &Symbols {
        &self.session.get().symbols
    }

    /// A stand-in for one of the caller's tensors. The `changing` dims become symbols, unless they are 0 or 1.
    pub fn tensor_input<'py>(
        &self,
        real: &Obj<'py>,
        changing: &[bool],
    ) -> Result<(Obj<'py>, TensorId, TensorSpec), Failure> {
        let session = self.session.get();
        let (Some(tensor), Some(ty)) = (TensorRef::of(real), type_of(real)) else {
            return unsupported("a tensor that is sparse, nested, quantised, conjugated or wrapped, or has no memory");
        };
        let span = tensor.byte_span();
        let tracking = match tensor.requires_grad() {
            false => Tracking::Untracked,
            true if stoker_torch::is_leaf(real)? => Tracking::Leaf,
            true => Tracking::WithHistory,
        };
        let _prepared = session.prepare_thread(real.py())?;
        let mut handles = self.handles.borrow_mut();
        let family = handles.family_at(&mut session.tape(), &span)?;
        // After all that can refuse the tensor, since only its own guard binds these symbols.
        let (sizes, strides) = layout::symbolic(self.symbols(), tensor.sizes(), tensor.strides(), changing);
        let ty = TensorType { sizes, strides, ..ty };
        let spec = TensorSpec { ty: ty.clone(), requires_grad: tracking != Tracking::Untracked, offset: None };
        let (object, id) = add_input(self.session.bind(real.py()), ty, tracking, None, family)?;
        handles.callers.push((id, span));
        if tracking == Tracking::WithHistory && stoker_torch::is_fragile_view(real)? {
            session.tape().unwritable_views.push((id, FRAGILE));
        }
        if let Some(reason) = self.spares_views.get().filter(|_| tracking != Tracking::Leaf) {
            let base = stoker_torch::base_of(real)?;
            session.tape().unwritable_views.extend(base.map(|_| (id, reason)));
        }
        session.tape().offsets.insert(id, (tensor.storage_offset(), false));
        Ok((object, id, spec))
    }

    pub fn int_input<'py>(&self, py: Python<'py>, value: i64) -> PyResult<(Obj<'py>, Sym)> {
        let sym = self.symbols().new_int(value);
        Ok((to_python(py, self.symbols(), &Number::Int(sym.into()))?, sym))
    }

    pub fn real_input<'py>(&self, py: Python<'py>, value: f64) -> PyResult<(Obj<'py>, RealSym)> {
        let sym = self.symbols().new_real(value);
        Ok((to_python(py, self.symbols(), &Number::Real(Real::Sym(sym)))?, sym))
    }

    pub fn symbolic(&self, object: &Obj<'_>) -> Option<Symbolic> {
        let session = self.session.get();
        if session.torch.is_stand_in(object) {
            return session.tape().find(object).map(Symbolic::Tensor);
        }
        if let Some(inner) = self.wrapped(object) {
            return Some(Symbolic::Tensor(inner));
        }
        let number = session.torch.is_symbolic_number(object).then(|| from_python(self.symbols(), object))??;
        Some(match self.symbols().simplify(&number) {
            Number::Int(size) => Symbolic::Int(size),
            Number::Real(real) => Symbolic::Real(real),
            Number::Bool(cond) => Symbolic::Bool(cond),
        })
    }

    /// Python's exact semantics for a function of `operator` or `math`, or for `int`, `float`, `bool`, `min`, `max`,
    /// `round` or `divmod`. Specialises what it cannot express.
    pub fn arithmetic<'py>(&self, name: &str, operands: &[Obj<'py>]) -> Result<Obj<'py>, Failure> {
        if let ("divmod", [first, _]) = (name, operands) {
            let parts = [self.arithmetic("floordiv", operands)?, self.arithmetic("mod", operands)?];
            return Ok(PyTuple::new(first.py(), parts)?.into_any());
        }
        numbers::arithmetic(self.symbols(), name, operands)
    }

    /// The plain int, float or bool, with a guard. Any other object comes back as it is.
    pub fn specialise<'py>(&self, object: &Obj<'py>) -> Result<Obj<'py>, Failure> {
        match from_python(self.symbols(), object).filter(|_| self.session.get().torch.is_symbolic_number(object)) {
            Some(number) => Ok(to_python(object.py(), self.symbols(), &self.symbols().specialise(&number)?)?),
            None => Ok(object.clone()),
        }
    }

    /// Requires a number to have this truth: by a guard, or by an assertion in the graph if it has no value yet.
    /// Gives false if it is known to have the other.
    pub fn expect(&self, number: &Obj<'_>, truth: bool) -> Result<bool, Failure> {
        let Some(number) = from_python(self.symbols(), number) else {
            return unsupported("a condition that is no number");
        };
        Ok(self.symbols().expect(if truth { number.truth() } else { not(number.truth()) }).is_some())
    }

    /// Begins code that not every call will run.
    pub fn open_scope(&self) -> Scope {
        self.symbols().open_scope()
    }

    /// Fails if that code fixed the value of an earlier number from a tensor, which later code would count on.
    pub fn close_scope(&self, scope: Scope) -> Result<(), Failure> {
        if self.symbols().close_scope(scope) { Ok(()) } else { Err(Failure::needs_value()) }
    }

    /// Says that the script needs the real tensor.
    ///
    /// # Panics
    /// If it is not one of this recorder's stand-ins.
    pub fn export(&self, tensor: &Obj<'_>) -> TensorId {
        let id = self.session.get().tape().find(tensor).expect("only a stand-in is exported");
        self.handles.borrow_mut().exported.insert(id);
        id
    }

    /// Opens a region that the user wants recomputed in the backward, from these stand-ins. If a backward may come,
    /// `call` names it, with a number that grows from one to the next.
    pub fn enter_checkpoint<'py>(
        &self,
        py: Python<'py>,
        call: Option<u64>,
        tensors: &[Obj<'py>],
    ) -> Result<(), Failure> {
        let _prepared = self.session.get().prepare_thread(py)?;
        let (tensors, _) = self.current_arguments(&PyTuple::new(py, tensors)?, None, &mut Vec::new())?;
        let mut arguments = Vec::new();
        for tensor in tensors {
            let id = self.session.get().tape().find(&tensor);
            arguments.extend(id.zip(crate::unseen::version(&tensor)?));
        }
        self.session.get().tape().enter_checkpoint(call, arguments);
        Ok(())
    }

    pub fn leave_checkpoint(&self) {
        self.session.get().tape().leave_checkpoint();
    }

    /// Counts the writes to the caller's tensors.
    pub fn writes_to_inputs(&self) -> u64 {
        self.session.get().tape().writes_to_inputs
    }

    pub fn in_checkpoint(&self) -> bool {
        self.session.get().tape().checkpoints.is_open()
    }

    /// So far, in those that have ended and the one that is open.
    pub fn draws_in_checkpoints(&self) -> Draws {
        self.session.get().tape().draws_in_checkpoints()
    }

    /// The first that has read a tensor from outside which the traced code writes.
    pub fn outdated_checkpoint(&self) -> Option<u64> {
        self.session.get().tape().checkpoints.outdated
    }

    /// For once a backward has used them up.
    pub fn forget_checkpoints(&self) {
        self.session.get().tape().checkpoints.forget_reads();
    }

    /// Ends the current segment, and gives its number. Stand-ins stay usable, as inputs of later segments.
    pub fn cut(&self, py: Python<'_>) -> Result<usize, Failure> {
        let mut tape = self.session.bind(py).get().tape();
        if tape.transforms > 0 {
            return unsupported("code that must run on real tensors, inside a torch.func transform");
        }
        tape.start_segment();
        Ok(tape.segment - 1)
    }

    /// Notes that a stand-in is a copy of one of the caller's tensors, which eager would use itself.
    pub fn note_copy(&self, tensor: TensorId) -> Result<(), Failure> {
        let mut tape = self.session.get().tape();
        let storage = tape.storage_of(tensor);
        tape.note_copy(storage, None)
    }

    pub fn refuse_copies(&self, refuses: bool) {
        self.session.get().tape().copies.are_refused = refuses;
    }

    /// With a reason, a write to one of the caller's views breaks the graph.
    pub fn spare_views(&self, reason: Option<&'static str>) {
        self.spares_views.set(reason);
    }

    /// Whether this is a view, at a write to whose memory the graph breaks.
    pub fn is_unwritable(&self, tensor: TensorId) -> bool {
        self.session.get().tape().unwritable_views.iter().any(|(view, _)| *view == tensor)
    }

    /// Whether the program could tell that the graph holds a copy where eager has a view.
    pub fn shows_a_copy(&self) -> bool {
        let handles = self.handles.borrow();
        self.session.get().tape().shows_a_copy(&handles.exported, handles.callers.iter().map(|(tensor, _)| *tensor))
    }

    /// A stand-in for a tensor that a real call after the last cut will have returned. It has the type of `like`, and
    /// may share its memory.
    pub fn adopt<'py>(&self, like: &Obj<'py>, requires_grad: bool) -> Result<(Obj<'py>, TensorId), Failure> {
        let this = self.session.bind(like.py());
        let tape = this.get().tape();
        let (ty, family) = match tape.find(like) {
            Some(tensor) => (Operand::of(&tape, tensor).ty, Some(tape.storage(tape.storage_of(tensor)).family)),
            None => (type_of(like).ok_or_else(|| Failure::Unsupported("a tensor that is not dense".into()))?, None),
        };
        drop(tape);
        let _prepared = this.get().prepare_thread(like.py())?;
        let tracking = if requires_grad { Tracking::WithHistory } else { Tracking::Untracked };
        let (object, id) = add_input(this, ty, tracking, None, family)?;
        if requires_grad && stoker_torch::is_fragile_view(like)? {
            this.get().tape().unwritable_views.push((id, FRAGILE));
        }
        Ok((object, id))
    }

    /// Closes each segment, and records its backward.
    pub fn finish(&self, py: Python<'_>) -> Result<Recording, Failure> {
        let this = self.session.bind(py);
        let session = this.get();
        self.leave_transforms(py)?;
        let _prepared = session.prepare_thread(py)?;
        let _plain = session.torch.with_grad(true);
        session.tape().flush_assertions();
        let (mut needed, mut segments) = (self.handles.borrow().exported.clone(), Vec::new());
        let count = session.tape().drafts.len();
        // What a segment must hand on is known once the later ones are closed.
        for number in (0..count).rev() {
            session.tape().segment = number;
            let mut segment = finish::close(this, &needed)?;
            let is_shown_view = |id| self.handles.borrow().exported.contains(id) && is_made_view(&session.tape(), *id);
            if segment.bypassed.iter().any(is_shown_view) {
                return unsupported("a view from before a call on real tensors, written through another");
            }
            drop_unused_inputs(&mut segment);
            needed.extend(segment.inputs.iter().chain(segment.restrided.iter().map(|(tensor, _)| tensor)));
            needed.extend(&segment.touched);
            segments.insert(0, segment);
        }
        let (conditions, known, late, hints) = self.symbols().outcome();
        let mut renumberer = Renumberer { known, late };
        segments.iter_mut().for_each(|segment| segment.graph = renumberer.copy(&segment.graph));
        session.check_settings()?;
        let written = self.handles.borrow().exclusive(&session.tape())?;
        let offsets = std::mem::take(&mut session.tape().offsets).into_iter();
        let offsets = offsets.filter_map(|(tensor, (offset, is_guarded))| is_guarded.then_some((tensor, offset)));
        let ignores_inference =
            !(self.minds_inference.get() || self.has_transformed.get() || session.has_met_wrappers());
        Ok(Recording {
            ignores_inference,
            segments,
            conditions,
            derived: self.symbols().derived(),
            written,
            offsets: offsets.collect(),
            hints,
        })
    }

    fn restore(&self, py: Python<'_>) -> PyResult<()> {
        self.leave_transforms(py)?;
        for mode in self.open_modes.take().into_iter().rev() {
            mode.call_method1(py, "__exit__", (py.None(), py.None(), py.None()))?;
        }
        let native = self.session.get().torch.native.bind(py);
        let depth = self.autocast_depth.get();
        for _ in 0..depth.abs() {
            native.call_method0(if depth > 0 { "autocast_decrement_nesting" } else { "autocast_increment_nesting" })?;
        }
        // It may hold stand-ins.
        if depth != 0 || native.call_method0("_is_any_autocast_enabled")?.is_truthy()? {
            native.call_method0("clear_autocast_cache")?;
        }
        Ok(())
    }
}

/// An input with a history is not the first stand-in for its memory either.
fn is_made_view(tape: &Tape, tensor: TensorId) -> bool {
    let storage = tape.storage(tape.storage_of(tensor));
    tape.is_view(tensor) && storage.input.is_none_or(|at| tape.drafts[storage.segment].inputs[at].stand_in != tensor)
}

impl Drop for Recorder {
    fn drop(&mut self) {
        Python::attach(|py| self.restore(py).unwrap_or_else(|error| error.write_unraisable(py, None)));
    }
}
