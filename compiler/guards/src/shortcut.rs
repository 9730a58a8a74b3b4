//! A quick way through the guards for as long as the caller's objects stay as they were on an earlier call.
//!
//! Most reads and checks become words of memory to compare, such as version numbers and pointers. The rest run
//! as usual. Which is which is learnt: what was seen to change between calls is not relied on again.

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use stoker_cpython::Obj;
use stoker_cpython::layout::{Ptr, Word};
use stoker_ir::Bindings;
use stoker_ir::guard::Path;

use crate::evidence::{Evidence, Known};
use crate::program::{Op, Program};

/// What has been seen to change from call to call.
#[derive(Default)]
pub(crate) struct Changing {
    paths: FxHashSet<Path>,
    /// By address.
    words: FxHashSet<usize>,
}

/// An op that still runs, once the words before it have been compared.
struct Step {
    words_end: usize,
    op: usize,
    /// Later steps rely on this read finding the same address as before.
    must_repeat: bool,
}

/// A group of distinct objects. Those that are known were distinct when it was recorded.
struct Group {
    sorted_known: Vec<Ptr>,
    others: Vec<Path>,
}

pub(crate) struct Shortcut {
    /// None is owned. An address may be used only after the steps that vouch for it have passed.
    pub values: Vec<Ptr>,
    words: Vec<Word>,
    steps: Vec<Step>,
    groups: Vec<Group>,
    _kept: Vec<Py<PyAny>>,
}

// SAFETY: the addresses are followed only under the GIL.
unsafe impl Send for Shortcut {}

pub(crate) enum Verdict {
    Passes,
    Fails,
    /// Something has changed, and only a full walk can tell whether it matters.
    Stale,
}

struct Recorder<'a> {
    program: &'a Program,
    changing: &'a mut Changing,
    earlier: FxHashMap<usize, Word>,
    known: Vec<Known>,
    listed: FxHashSet<Word>,
    words: Vec<Word>,
    steps: Vec<Step>,
    kept: Vec<Py<PyAny>>,
}

impl Recorder<'_> {
    /// Takes the words before the op runs, so that a change in between can only make them stale.
    fn before(&mut self, py: Python<'_>, position: usize, values: &[Ptr]) {
        // SAFETY: a walk owns all that it has read.
        let mut evidence = unsafe { Evidence::new(py, values, &self.known) };
        let op = &self.program.ops[position];
        let proof = match op {
            Op::Read(path, _) if self.stays_missing(*path, values) => Some(Known::Address),
            Op::Read(path, read) => evidence.of_read(read, self.program.is_only_indexed[path.index()]),
            Op::Check(path, test, _) => evidence.of_check(*path, test).map(|()| Known::Nothing),
        };
        let Evidence { words, kept, .. } = evidence;
        let changed = words.iter().filter(|word| self.earlier.get(&word.address()).is_some_and(|old| old != *word));
        self.changing.words.extend(changed.map(Word::address));
        let proof = proof.filter(|_| !words.iter().any(|word| self.changing.words.contains(&word.address())));
        let must_repeat = matches!(op, Op::Read(path, _) if !self.changing.paths.contains(path));
        if proof.is_some() {
            self.words.extend(words.into_iter().filter(|word| self.listed.insert(*word)));
            self.kept.extend(kept.map(Bound::unbind));
        } else {
            self.steps.push(Step { words_end: self.words.len(), op: position, must_repeat });
        }
        if let Op::Read(path, _) = op {
            self.known[path.index()] = proof.unwrap_or(if must_repeat { Known::Address } else { Known::Nothing });
        }
    }

    fn stays_missing(&self, path: Path, values: &[Ptr]) -> bool {
        self.program.guards.paths[path.index()]
            .parents()
            .any(|parent| self.known[parent.index()] > Known::Nothing && values[parent.index()].is_null())
    }

    fn group(&self, paths: &[Path], values: &[Ptr]) -> Group {
        let (known, others): (Vec<Path>, _) = paths.iter().partition(|path| self.known[path.index()] > Known::Nothing);
        let mut sorted_known: Vec<Ptr> = known.iter().map(|path| values[path.index()]).collect();
        sorted_known.sort_unstable();
        Group { sorted_known, others }
    }
}

impl Changing {
    pub fn note_paths(&mut self, earlier: &Shortcut, values: &[Ptr]) {
        let pairs = earlier.values.iter().zip(values).enumerate();
        self.paths.extend(pairs.filter(|(_, (old, new))| old != new).map(|(path, _)| Path::new(path)));
    }
}

impl Shortcut {
    /// Walks the guards, which should pass. Words that differ from those of `earlier` are noted as changing.
    pub fn record<'py>(
        py: Python<'py>,
        program: &Program,
        inputs: &[Obj<'py>],
        changing: &mut Changing,
        earlier: Option<&Shortcut>,
    ) -> Option<Shortcut> {
        let earlier = earlier.iter().flat_map(|earlier| &earlier.words).map(|word| (word.address(), *word)).collect();
        let mut recorder = Recorder {
            program,
            changing,
            earlier,
            known: vec![Known::Nothing; program.guards.paths.len()],
            listed: FxHashSet::default(),
            words: Vec::new(),
            steps: Vec::new(),
            kept: Vec::new(),
        };
        let mut walk = program.start();
        program.walk(py, inputs, &mut walk, |position, values| recorder.before(py, position, values)).ok()?;
        let groups = program.guards.distinct.iter().map(|paths| recorder.group(paths, &walk.values)).collect();
        let Recorder { words, steps, kept, .. } = recorder;
        Some(Shortcut { values: walk.values, words, steps, groups, _kept: kept })
    }

    /// If it passes, `values` holds a live object at each wanted path for as long as `made` lives and no Python runs.
    pub fn run<'py>(
        &mut self,
        py: Python<'py>,
        program: &Program,
        inputs: &[Obj<'py>],
        bindings: &mut Bindings,
        made: &mut Vec<Obj<'py>>,
    ) -> Verdict {
        // SAFETY: a word is loaded only after the words and steps that prove its object alive, and so is an address.
        unsafe {
            let unchanged = |words: &[Word]| words.iter().all(|word| word.is_unchanged());
            let mut words_start = 0;
            for step in &self.steps {
                if !unchanged(&self.words[words_start..step.words_end]) {
                    return Verdict::Stale;
                }
                words_start = step.words_end;
                match &program.ops[step.op] {
                    Op::Read(path, read) => {
                        let value = |parent: Path| self.values[parent.index()];
                        let Some(found) = read.run_without_python(py, inputs, value, made) else {
                            return Verdict::Stale;
                        };
                        if step.must_repeat && found != self.values[path.index()] {
                            return Verdict::Stale;
                        }
                        self.values[path.index()] = found;
                    }
                    Op::Check(path, test, _) if test.would_run_python(py, *path, &self.values) => {
                        return Verdict::Stale;
                    }
                    Op::Check(path, test, _) if !test.passes(py, *path, &self.values, bindings) => {
                        return Verdict::Fails;
                    }
                    Op::Check(..) => {}
                }
            }
            if !unchanged(&self.words[words_start..]) {
                return Verdict::Stale;
            }
            let passes = self.groups.iter().all(|group| group.is_distinct(&self.values))
                && program.finish(py, &self.values, bindings).is_ok();
            if passes { Verdict::Passes } else { Verdict::Fails }
        }
    }
}

impl Group {
    fn is_distinct(&self, values: &[Ptr]) -> bool {
        let others = self.others.iter().map(|path| values[path.index()]);
        let mut others: Vec<Ptr> = others.filter(|object| !object.is_null()).collect();
        others.sort_unstable();
        others.windows(2).all(|pair| pair[0] != pair[1])
            && others.iter().all(|object| self.sorted_known.binary_search(object).is_err())
    }
}
