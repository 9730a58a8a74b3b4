//! The flat program that guards link to, and the full walk through it.

use std::ptr::null_mut;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_cpython::Obj;
use stoker_cpython::layout::Ptr;
use stoker_ir::guard::{Access, Check, Guards, Path};
use stoker_ir::{Bindings, Size, Sym};
use stoker_torch::TensorRef;

use crate::access::Read;
use crate::check::{Symbols, Test, other_path};

pub(crate) enum Op {
    Read(Path, Read),
    /// With its position in [`Guards::checks`].
    Check(Path, Test, usize),
}

pub(crate) struct Program {
    pub guards: Guards,
    /// Each read comes just before the first check that needs it, so a mismatch ends the walk early.
    pub ops: Vec<Op>,
    /// The paths whose objects a match hands out.
    pub wanted: Vec<Path>,
    /// By path: whether it is an `Items` tuple of which only the length and the items matter.
    pub is_only_indexed: Vec<bool>,
    /// If any tensor is written: every tensor, and whether it is.
    spans: Vec<(Path, bool)>,
    deferred: Vec<(Sym, Size)>,
    int_symbols: usize,
}

/// Why a walk did not match.
#[derive(Debug)]
pub(crate) enum Failure {
    Check(usize),
    Gone(Path),
    Same(Path, Path),
    Overlap(Path, Path),
    Condition(usize),
    Deferred(Size),
}

/// The state of a full walk. It owns all that it has read.
pub(crate) struct Walk<'py> {
    pub values: Vec<Ptr>,
    pub bindings: Bindings,
    held: Vec<Obj<'py>>,
}

impl<'py> Walk<'py> {
    pub fn object(&self, py: Python<'py>, path: Path) -> Option<Obj<'py>> {
        // SAFETY: `held` keeps what was read alive.
        unsafe { Bound::from_borrowed_ptr_or_opt(py, self.values[path.index()]) }
    }
}

struct Linker<'a, 'py> {
    py: Python<'py>,
    guards: &'a Guards,
    is_read: Vec<bool>,
    ops: Vec<Op>,
}

impl Linker<'_, '_> {
    fn read(&mut self, path: Path) -> PyResult<()> {
        // A linked list in the user's data makes a chain too long to recurse along.
        let mut pending = vec![path];
        while let Some(&path) = pending.last() {
            let access = &self.guards.paths[path.index()];
            match access.parents().find(|parent| !self.is_read[parent.index()]) {
                Some(parent) if parent >= path => return Err(PyValueError::new_err("a path comes before its parent")),
                Some(parent) => pending.push(parent),
                None => {
                    if !std::mem::replace(&mut self.is_read[path.index()], true) {
                        self.ops.push(Op::Read(path, Read::link(self.py, access)?));
                    }
                    pending.pop();
                }
            }
        }
        Ok(())
    }
}

impl Program {
    pub fn link(py: Python<'_>, guards: &Guards, wanted: &[Path]) -> PyResult<Program> {
        let mut linker = Linker { py, guards, is_read: vec![false; guards.paths.len()], ops: Vec::new() };
        let mut symbols = Symbols { bound: vec![false; guards.int_symbols as usize], deferred: Vec::new() };
        for (position, (path, check)) in guards.checks.iter().enumerate() {
            other_path(check).into_iter().chain([*path]).try_for_each(|path| linker.read(path))?;
            linker.ops.push(Op::Check(*path, Test::link(py, check, &mut symbols)?, position));
        }
        let handed_on = || wanted.iter().chain(guards.distinct.iter().flatten()).chain(&guards.written).copied();
        handed_on().try_for_each(|path| linker.read(path))?;
        Ok(Program {
            guards: guards.clone(),
            ops: linker.ops,
            wanted: wanted.to_vec(),
            is_only_indexed: only_indexed(guards, handed_on()),
            spans: spans(guards),
            int_symbols: symbols.bound.len(),
            deferred: symbols.deferred,
        })
    }

    pub fn bindings(&self) -> Bindings {
        Bindings { ints: vec![0; self.int_symbols], reals: vec![0.0; self.guards.real_symbols as usize] }
    }

    pub fn start<'py>(&self) -> Walk<'py> {
        Walk { values: vec![null_mut(); self.guards.paths.len()], bindings: self.bindings(), held: Vec::new() }
    }

    /// Runs everything, and shows each op to `before` first.
    pub fn walk<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Obj<'py>],
        walk: &mut Walk<'py>,
        mut before: impl FnMut(usize, &[Ptr]),
    ) -> Result<(), Failure> {
        for (position, op) in self.ops.iter().enumerate() {
            before(position, &walk.values);
            match op {
                // SAFETY: parents are read first, and `held` keeps them alive.
                Op::Read(path, read) => unsafe {
                    let found = read.run(py, inputs, |parent| walk.values[parent.index()], &mut walk.held);
                    walk.held.extend(Bound::from_borrowed_ptr_or_opt(py, found));
                    walk.values[path.index()] = found;
                },
                Op::Check(path, test, check) => {
                    // SAFETY: as above.
                    if !unsafe { test.passes(py, *path, &walk.values, &mut walk.bindings) } {
                        return Err(Failure::Check(*check));
                    }
                }
            }
        }
        if let Some((first, second)) = self.guards.distinct.iter().find_map(|group| same_pair(group, &walk.values)) {
            return Err(Failure::Same(first, second));
        }
        // SAFETY: as above.
        unsafe { self.finish(py, &walk.values, &mut walk.bindings) }
    }

    /// The checks that need all paths read and all symbols bound.
    ///
    /// # Safety
    /// `values` must hold null or a live object at each path that is wanted or is a tensor.
    pub unsafe fn finish(&self, py: Python<'_>, values: &[Ptr], bindings: &mut Bindings) -> Result<(), Failure> {
        let differs = |(spare, size): &&(Sym, Size)| bindings.ints[spare.index()] != size.eval(&bindings.ints);
        if let Some((_, size)) = self.deferred.iter().find(differs) {
            return Err(Failure::Deferred(size.clone()));
        }
        bindings.ints.truncate(self.guards.int_symbols as usize);
        for (sym, real) in &self.guards.derived {
            bindings.ints[sym.index()] = real.eval(bindings) as i64;
        }
        if let Some(failed) = self.guards.conditions.iter().position(|condition| !condition.eval(bindings)) {
            return Err(Failure::Condition(failed));
        }
        if let Some(gone) = self.wanted.iter().find(|path| values[path.index()].is_null()) {
            return Err(Failure::Gone(*gone));
        }
        let span = |&(path, is_written): &(Path, bool)| {
            // SAFETY: the caller's contract.
            let tensor = unsafe { Borrowed::from_ptr_or_opt(py, values[path.index()]) }?;
            Some((TensorRef::of(&tensor)?.byte_span(), path, is_written)).filter(|(bytes, ..)| !bytes.is_empty())
        };
        overlap(self.spans.iter().filter_map(span).collect())
    }
}

fn same_pair(group: &[Path], values: &[Ptr]) -> Option<(Path, Path)> {
    let mut found: Vec<(Ptr, Path)> = group.iter().map(|path| (values[path.index()], *path)).collect();
    found.sort_unstable();
    found.windows(2).find(|pair| pair[0].0 == pair[1].0 && !pair[0].0.is_null()).map(|pair| (pair[0].1, pair[1].1))
}

/// Sweeps through memory, remembering the span that reaches furthest, and the written one that does.
fn overlap(mut spans: Vec<(std::ops::Range<usize>, Path, bool)>) -> Result<(), Failure> {
    spans.sort_unstable_by_key(|(bytes, ..)| bytes.start);
    let (mut furthest, mut furthest_written) = (None, None);
    for (bytes, path, is_written) in spans {
        let rival = if is_written { furthest } else { furthest_written };
        if let Some((_, earlier)) = rival.filter(|(end, _)| *end > bytes.start) {
            return Err(Failure::Overlap(earlier, path));
        }
        furthest = furthest.max(Some((bytes.end, path)));
        if is_written {
            furthest_written = furthest_written.max(Some((bytes.end, path)));
        }
    }
    Ok(())
}

fn spans(guards: &Guards) -> Vec<(Path, bool)> {
    if guards.written.is_empty() {
        return Vec::new();
    }
    let tensors = guards.checks.iter().filter(|(_, check)| matches!(check, Check::Tensor(_)));
    let mut spans: std::collections::BTreeMap<Path, bool> = tensors.map(|(path, _)| (*path, false)).collect();
    spans.extend(guards.written.iter().map(|path| (*path, true)));
    spans.into_iter().collect()
}

fn only_indexed(guards: &Guards, handed_on: impl Iterator<Item = Path>) -> Vec<bool> {
    let read_from = guards.paths.iter().filter(|access| !matches!(access, Access::Index(..))).flat_map(Access::parents);
    let checks = guards.checks.iter().filter(|(_, check)| !matches!(check, Check::Len(_) | Check::Present));
    let checked = checks.flat_map(|(path, check)| other_path(check).into_iter().chain([*path]));
    let mut flags: Vec<bool> = guards.paths.iter().map(|access| matches!(access, Access::Items(_))).collect();
    for path in handed_on.chain(read_from).chain(checked) {
        flags[path.index()] = false;
    }
    flags
}
