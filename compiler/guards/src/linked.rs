//! Guards that are ready to run.

use std::sync::Mutex;

use pyo3::ffi;
use pyo3::prelude::*;
use stoker_cpython::Obj;
use stoker_cpython::layout::Ptr;
use stoker_ir::Bindings;
use stoker_ir::guard::{Access, Guards, Literal, Path};
use stoker_ir::plan::Entry;
use stoker_torch::State;

use crate::describe::{Words, input_names};
use crate::program::{Op, Program};
use crate::shortcut::{Changing, Shortcut, Verdict};
use stoker_ir::guard::Check;
use stoker_ir::{Compare, Cond, Size};

/// A shortcut that served this many calls has paid for itself, so what ended it may be relied on again.
const CALLS_TO_PAY_OFF: u64 = 32;

/// What is known to change is forgotten after each power of this many matches: start-up is more restless than the rest.
const FORGETTING_BASE: u64 = 16;

/// Holds none of the user's objects, and may be used from any thread.
pub struct Linked {
    program: Program,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    shortcut: Option<Shortcut>,
    changing: Changing,
    matches: u64,
    recorded_at: u64,
    forget_at: u64,
}

/// What a call that passed the guards hands to the plan.
pub struct Match<'py> {
    /// The objects at the wanted paths, in their order.
    pub found: Vec<Obj<'py>>,
    pub bindings: Bindings,
}

/// What a C function that only reads gave a thread. `None` if it raised.
pub struct Answer {
    pub callee: Py<PyAny>,
    pub args: Vec<Literal>,
    pub result: Option<Py<PyAny>>,
}

/// Keeps the collector off, since a finaliser could free what the guards have borrowed.
struct NoCollection {
    was_enabled: bool,
}

impl NoCollection {
    fn start(_py: Python<'_>) -> NoCollection {
        // SAFETY: the GIL is held.
        NoCollection { was_enabled: unsafe { ffi::PyGC_Disable() } != 0 }
    }
}

impl Drop for NoCollection {
    fn drop(&mut self) {
        if self.was_enabled {
            // SAFETY: this never leaves the call that holds the GIL.
            unsafe { ffi::PyGC_Enable() };
        }
    }
}

impl Linked {
    pub fn new(py: Python<'_>, guards: &Guards) -> PyResult<Linked> {
        Linked::wanting(py, guards, &[])
    }

    /// Links guards whose [`Match`] holds the objects at these paths.
    pub fn wanting(py: Python<'_>, guards: &Guards, wanted: &[Path]) -> PyResult<Linked> {
        let memory = Memory { forget_at: FORGETTING_BASE * FORGETTING_BASE, ..Memory::default() };
        Ok(Linked { program: Program::link(py, guards, wanted)?, memory: Mutex::new(memory) })
    }

    pub fn matches<'py>(&self, py: Python<'py>, inputs: &[Obj<'py>], state: &State) -> bool {
        self.find(py, inputs, state).is_some()
    }

    pub fn find<'py>(&self, py: Python<'py>, inputs: &[Obj<'py>], state: &State) -> Option<Match<'py>> {
        self.suits(state).then(|| self.find_in(py, inputs))?
    }

    fn suits(&self, state: &State) -> bool {
        let Guards { torch_state, ignores_inference, .. } = &self.program.guards;
        state.key() == torch_state || *ignores_inference && state.is_inference_for(torch_state)
    }

    /// For a call that matches: each tensor, with a dim whose size the plan leaves open, and a number that
    /// is the same for sizes that must be equal.
    pub fn open_sizes<'py>(&self, py: Python<'py>, inputs: &[Obj<'py>]) -> Vec<(Obj<'py>, usize, usize)> {
        let _no_collection = NoCollection::start(py);
        let (mut walk, mut found) = (self.program.start(), Vec::new());
        let _ = self.program.walk(py, inputs, &mut walk, |_, _| ());
        let guards = &self.program.guards;
        // By symbol. `None` for one that is held to a constant.
        let mut groups: Vec<_> = (0..guards.int_symbols as usize).map(Some).collect();
        for condition in &guards.conditions {
            let Cond::Ints(Compare::Eq, left, right) = condition else { continue };
            let group = |size: &Size| size.as_const().map(|_| None).or(size.as_sym().map(|sym| groups[sym.index()]));
            if let Some((left, right)) = group(left).zip(group(right)) {
                groups.iter_mut().filter(|own| **own == left.max(right)).for_each(|own| *own = left.min(right));
            }
        }
        for (path, check) in &guards.checks {
            let (Check::Tensor(spec), Some(tensor)) = (check, walk.object(py, *path)) else { continue };
            for (dim, size) in spec.ty.sizes.iter().enumerate() {
                if let Some(group) = size.as_sym().and_then(|symbol| groups[symbol.index()]) {
                    found.push((tensor.clone(), dim, group));
                }
            }
        }
        found
    }

    /// All but the check of torch's state.
    pub(crate) fn find_in<'py>(&self, py: Python<'py>, inputs: &[Obj<'py>]) -> Option<Match<'py>> {
        let _no_collection = NoCollection::start(py);
        // Never waits: a thread that finds the shortcut in use takes the long way.
        let mut memory = self.memory.try_lock().ok();
        if let Some(Memory { shortcut: Some(shortcut), matches, forget_at, .. }) = memory.as_deref_mut()
            && matches < forget_at
        {
            let (mut bindings, mut made) = (self.program.bindings(), Vec::new());
            match shortcut.run(py, &self.program, inputs, &mut bindings, &mut made) {
                Verdict::Passes => {
                    *matches += 1;
                    // SAFETY: the shortcut has just passed.
                    return Some(unsafe { self.hand_out(py, &shortcut.values, bindings) });
                }
                Verdict::Fails => return None,
                Verdict::Stale => {}
            }
        }
        let mut walk = self.program.start();
        self.program.walk(py, inputs, &mut walk, |_, _| ()).ok()?;
        if let Some(memory) = &mut memory {
            memory.learn(py, &self.program, inputs, &walk.values);
        }
        // SAFETY: the walk owns what it found.
        Some(unsafe { self.hand_out(py, &walk.values, std::mem::take(&mut walk.bindings)) })
    }

    /// The first guard that fails, in words, with the old and the new value.
    pub fn why_not<'py>(&self, py: Python<'py>, entry: &Entry, inputs: &[Obj<'py>], state: &State) -> Option<String> {
        let guards = &self.program.guards;
        if !self.suits(state) {
            return Some(state.difference(&guards.torch_state).unwrap_or_else(|| "torch's settings changed".into()));
        }
        let names = input_names(entry, inputs);
        let _no_collection = NoCollection::start(py);
        let mut walk = self.program.start();
        let failure = self.program.walk(py, inputs, &mut walk, |_, _| ()).err()?;
        Some(failure.in_words(&Words::new(guards, &names), &|path| walk.object(py, path), &walk.bindings))
    }

    /// The calls that the guards make on this thread, up to the first check that fails.
    pub fn answers<'py>(&self, py: Python<'py>, inputs: &[Obj<'py>]) -> Vec<Answer> {
        let _no_collection = NoCollection::start(py);
        let (mut walk, mut reached) = (self.program.start(), 0);
        let _ = self.program.walk(py, inputs, &mut walk, |position, _| reached = position + 1);
        let answer = |op: &Op| {
            let Op::Read(path, _) = op else { return None };
            let Access::Call(callee, args) = &self.program.guards.paths[path.index()] else { return None };
            let (callee, result) = (walk.object(py, *callee)?.unbind(), walk.object(py, *path).map(Bound::unbind));
            Some(Answer { callee, args: args.clone(), result })
        };
        self.program.ops[..reached].iter().filter_map(answer).collect()
    }

    unsafe fn hand_out<'py>(&self, py: Python<'py>, values: &[Ptr], bindings: Bindings) -> Match<'py> {
        // SAFETY: the caller's values hold a live object at each wanted path.
        let own = |path: &Path| unsafe { Bound::from_borrowed_ptr(py, values[path.index()]) };
        Match { found: self.program.wanted.iter().map(own).collect(), bindings }
    }
}

impl Memory {
    /// Called after a full walk has passed, with what it found.
    fn learn<'py>(&mut self, py: Python<'py>, program: &Program, inputs: &[Obj<'py>], values: &[Ptr]) {
        self.matches += 1;
        if self.matches == 1 {
            // Guards that only choose among cached plans are not run again.
            return;
        }
        if self.matches >= self.forget_at {
            (self.shortcut, self.changing) = (None, Changing::default());
            self.forget_at = self.forget_at.saturating_mul(FORGETTING_BASE);
        }
        let short_lived = self.shortcut.take().filter(|_| self.matches - self.recorded_at < CALLS_TO_PAY_OFF);
        if let Some(earlier) = &short_lived {
            self.changing.note_paths(earlier, values);
        }
        self.shortcut = Shortcut::record(py, program, inputs, &mut self.changing, short_lived.as_ref());
        self.recorded_at = self.matches;
    }
}
