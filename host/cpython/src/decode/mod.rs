//! Turns one version's bytecode into the common instruction set. A pure function of bytes and tables.
//!
//! Wherever a decoded instruction has an offset, its stack is the one that CPython has there. Generators are the
//! exception, since CPython never takes one over: `yield from` has the stack of 3.11 in every version.

mod translate;

use crate::instr::{Decoded, Handler, Instr, Label, Located};
use crate::tables::{ExceptionRange, read_exception_table};

/// The minor versions of CPython 3 that can be decoded.
pub const VERSIONS: std::ops::RangeInclusive<u8> = 11..=15;

/// The parts of a code object that decoding needs.
#[derive(Clone, Debug, Default)]
pub struct RawCode<'a> {
    pub minor_version: u8,
    /// `opcode.opname` of that version.
    pub opnames: &'a [&'static str],
    pub bytes: Vec<u8>,
    pub exception_table: Vec<u8>,
    pub first_line: u32,
    /// The byte offsets at which a line starts, in order, each with its line.
    pub lines: Vec<(u32, u32)>,
    pub names: Vec<String>,
    pub variables: Vec<String>,
    pub cells: Vec<String>,
    pub free: Vec<String>,
}

/// One of CPython's instructions, with its `EXTENDED_ARG`s and inline caches.
#[derive(Clone, Copy, Debug)]
struct Unit {
    name: &'static str,
    arg: u32,
    start: u32,
    end: u32,
}

fn units(raw: &RawCode) -> Vec<Unit> {
    let mut units: Vec<Unit> = Vec::new();
    let (mut start, mut arg) = (0, 0u32);
    for (pair, end) in raw.bytes.chunks_exact(2).zip((2..).step_by(2)) {
        arg = arg << 8 | u32::from(pair[1]);
        match (raw.opnames.get(usize::from(pair[0])).copied().unwrap_or("an unknown opcode"), units.last_mut()) {
            ("EXTENDED_ARG", _) => continue,
            ("CACHE", Some(last)) => last.end = end,
            (name, _) => units.push(Unit { name, arg, start, end }),
        }
        (start, arg) = (end, 0);
    }
    units
}

/// Whether an opcode, with its argument as `dis` shows it, is one that a class body needs for functions and constants.
pub fn only_defines(opname: &str, argument: &str) -> bool {
    const DEFINING: &str = "
        RESUME NOP EXTENDED_ARG COPY_FREE_VARS MAKE_CELL LOAD_CONST LOAD_SMALL_INT LOAD_COMMON_CONSTANT LOAD_CLOSURE
        LOAD_FAST LOAD_FAST_BORROW LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_LOCALS BUILD_TUPLE
        MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE PRECALL COPY RETURN_VALUE RETURN_CONST";
    DEFINING.split_whitespace().any(|known| known == opname) || (opname, argument) == ("STORE_DEREF", "__classdict__")
}

/// Decodes, or says what is wrong with the code.
pub fn decode_raw(raw: &RawCode) -> Result<Decoded, String> {
    if !VERSIONS.contains(&raw.minor_version) {
        return Err(format!("the bytecode of Python 3.{} is not known", raw.minor_version));
    }
    let units = units(raw);
    let ranges = read_exception_table(&raw.exception_table);
    let mut instrs: Vec<Located> = Vec::with_capacity(units.len());
    let mut position = 0;
    while position < units.len() {
        let (translated, consumed) = translate::translate(raw.minor_version, &units, position);
        let (start, last) = (units[position].start, units[position + consumed - 1]);
        let line = raw.lines[..raw.lines.partition_point(|(offset, _)| *offset <= last.start)].last();
        let line = line.map_or(raw.first_line, |(_, line)| *line);
        let handler = handler_at(&units, &ranges, last.start);
        let offsets = std::iter::once(Some(start)).chain(std::iter::repeat(None));
        instrs.extend(translated.into_iter().zip(offsets).map(|(instr, offset)| Located {
            instr,
            line,
            handler,
            offset,
        }));
        position += consumed;
    }
    resolve_labels(&mut instrs)?;
    let slots = slots(raw);
    Ok(Decoded { always_live: always_live(raw, &slots, &instrs), instrs, slots })
}

/// The handler's target is still a byte offset.
fn handler_at(units: &[Unit], ranges: &[ExceptionRange], offset: u32) -> Option<Handler> {
    let range_at = |offset| {
        let range = ranges.get(ranges.partition_point(|range| range.end <= offset))?;
        (range.start <= offset).then_some(range)
    };
    let is_written = |range: &&ExceptionRange| {
        !units.get(units.partition_point(|unit| unit.start < range.target)).is_some_and(translate::tends_generator)
    };
    let outwards = std::iter::successors(range_at(offset), |range| range_at(range.target));
    let range = outwards.take(ranges.len()).find(is_written)?;
    Some(Handler { target: range.target, depth: range.depth, push_offset: range.lasti })
}

/// Replaces byte offsets with positions.
fn resolve_labels(instrs: &mut [Located]) -> Result<(), String> {
    let starts: Vec<(u32, Label)> =
        instrs.iter().zip(0..).filter_map(|(located, label)| Some((located.offset?, label))).collect();
    for located in instrs {
        let handler = located.handler.as_mut().map(|handler| &mut handler.target);
        for target in located.instr.target_mut().into_iter().chain(handler) {
            let found = starts.binary_search_by_key(target, |(offset, _)| *offset);
            *target = starts[found.map_err(|_| format!("a jump to byte {target} lands inside an instruction"))?].1;
        }
    }
    Ok(())
}

fn slots(raw: &RawCode) -> Vec<String> {
    let own_cells = raw.cells.iter().filter(|name| !raw.variables.contains(name));
    raw.variables.iter().chain(own_cells).chain(&raw.free).cloned().collect()
}

fn always_live(raw: &RawCode, slots: &[String], instrs: &[Located]) -> Vec<bool> {
    let named = |index: u32, among: &[&str]| raw.names.get(index as usize).is_some_and(|name| among.contains(&&**name));
    let inspects_itself = instrs.iter().any(|located| match located.instr {
        Instr::LoadGlobal(name) => {
            named(name, &["locals", "vars", "dir", "eval", "exec", "breakpoint", "currentframe"])
        }
        Instr::LoadAttr(name) | Instr::LoadMethod(name) => named(name, &["_getframe", "currentframe", "f_locals"]),
        _ => false,
    });
    let may_call_super = raw.free.iter().any(|name| name == "__class__");
    let is_cell = |slot: usize| slot >= raw.variables.len() || raw.cells.contains(&slots[slot]);
    (0..slots.len()).map(|slot| inspects_itself || is_cell(slot) || (slot == 0 && may_call_super)).collect()
}

impl Instr {
    /// Where this may jump.
    pub fn target(mut self) -> Option<Label> {
        self.target_mut().copied()
    }

    fn target_mut(&mut self) -> Option<&mut Label> {
        match self {
            Instr::Jump(target)
            | Instr::JumpIf(_, target)
            | Instr::JumpIfOrPop(_, target)
            | Instr::ForIter(target)
            | Instr::Send(target) => Some(target),
            _ => None,
        }
    }
}
