//! Bytecode that real interpreters made, from `fixtures/make.py`, decodes to the one instruction set.

use stoker_cpython::decode::{RawCode, decode_raw};
use stoker_cpython::instr::{BinaryOp, Decoded, Instr};
use stoker_cpython::live_slots;

const FIXTURES: [&str; 5] = [
    include_str!("fixtures/3.11.txt"),
    include_str!("fixtures/3.12.txt"),
    include_str!("fixtures/3.13.txt"),
    include_str!("fixtures/3.14.txt"),
    include_str!("fixtures/3.15.txt"),
];

struct Sample {
    name: String,
    decoded: Decoded,
    stack_size: i64,
}

fn samples(fixture: &'static str) -> Vec<Sample> {
    let lines = || fixture.lines().map(|line| line.split_once(' ').unwrap_or((line, "")));
    let opnames: Vec<&str> = lines().find(|(key, _)| *key == "opnames").unwrap().1.split(' ').collect();
    let hex =
        |text: &str| (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap()).collect();
    let words = |text: &str| text.split_whitespace().map(str::to_owned).collect();
    let pair =
        |text: &str| text.split_once(':').map(|(at, line)| (at.parse().unwrap(), line.parse().unwrap())).unwrap();
    let (mut raw, mut name, mut samples) = (RawCode { opnames: &opnames, ..RawCode::default() }, "", Vec::new());
    for (key, value) in lines() {
        match key {
            "version" => raw.minor_version = value.parse().unwrap(),
            "code" => name = value,
            "bytes" => raw.bytes = hex(value),
            "exceptions" => raw.exception_table = hex(value),
            "lines" => raw.lines = value.split_whitespace().map(pair).collect(),
            "names" => raw.names = words(value),
            "varnames" => raw.variables = words(value),
            "cellvars" => raw.cells = words(value),
            "freevars" => raw.free = words(value),
            "stack" => samples.push(Sample {
                name: format!("{name} in 3.{}", raw.minor_version),
                decoded: decode_raw(&raw).unwrap(),
                stack_size: value.parse().unwrap(),
            }),
            _ => {}
        }
    }
    samples
}

/// How the stack grows on going to the next instruction, and on jumping, as `instr.rs` documents it.
fn stack_effects(instr: Instr) -> (Option<i64>, Option<i64>) {
    use Instr::*;
    let count = i64::from;
    let next = match instr {
        Jump(_) => return (None, Some(0)),
        JumpIf(..) => return (Some(-1), Some(-1)),
        JumpIfOrPop(..) => return (Some(-1), Some(0)),
        ForIter(_) => return (Some(1), Some(-1)),
        Send(_) => return (Some(0), Some(-1)),
        Return | Raise(_) | Reraise => return (None, None),
        Other(name) => panic!("{name} is not decoded"),
        Nop | Swap(_) | DeleteLocal(_) | MakeCell(_) | CopyFreeVars(_) | DeleteCell(_) | DeleteGlobal(_) => 0,
        LoadAttr(_) | Unary(_) | ListToTuple | GetIter | Yield | ExceptionMatches => 0,
        PushNull | Copy(_) | LoadConst(_) | LoadSmallInt(_) | LoadBuiltin(_) | LoadLocal(_) | TakeLocal(_) => 1,
        LoadCell(_) | LoadGlobal(_) | LoadMethod(_) | ReturnGenerator | PushHandled | EnterWith => 1,
        ExitWithException | ImportFrom(_) | GetLen | MatchMapping | MatchSequence | MatchKeys => 1,
        Pop | StoreLocal(_) | StoreCell(_) | StoreGlobal(_) | DeleteAttr(_) | GetItem | Binary { .. } => -1,
        Compare(_) | Is { .. } | Contains { .. } | ListAppend(_) | ListExtend(_) | SetAdd(_) | SetUpdate(_) => -1,
        DictUpdate { .. } | PopHandled | Import(_) => -1,
        StoreAttr(_) | DeleteItem | DictAdd(_) | MatchClass(_) => -2,
        SetItem => -3,
        BuildTuple(items) | BuildList(items) | BuildSet(items) | BuildString(items) | BuildSlice(items) => {
            1 - count(items)
        }
        BuildDict(pairs) => 1 - 2 * count(pairs),
        BuildDictFromKeys(values) => -count(values),
        Unpack(items) => count(items) - 1,
        UnpackStar { before, after } => count(before + after),
        Format { has_spec, .. } => -i64::from(has_spec),
        Call { args, .. } => -1 - count(args),
        CallUnpacked { has_keywords } => -2 - i64::from(has_keywords),
        MakeFunction(parts) => -count(parts.count_ones()),
    };
    (Some(next), None)
}

#[test]
fn every_way_to_an_instruction_agrees_on_the_depth_of_the_stack() {
    for Sample { name, decoded, stack_size } in FIXTURES.into_iter().flat_map(samples) {
        let mut depths = vec![None; decoded.instrs.len()];
        let mut pending = vec![(0, 0)];
        while let Some((label, depth)) = pending.pop() {
            if let Some(known) = depths[label as usize].replace(depth) {
                assert_eq!(known, depth, "{name}, instruction {label}");
                continue;
            }
            let located = decoded.instrs[label as usize];
            let least = i64::from(located.instr == Instr::Return);
            assert!(depth >= least && (located.offset.is_none() || depth <= stack_size), "{name}, instruction {label}");
            let (next, jump) = stack_effects(located.instr);
            pending.extend(next.map(|effect| (label + 1, depth + effect)));
            pending.extend(located.instr.target().zip(jump.map(|effect| depth + effect)));
            let caught =
                |handler: stoker_cpython::instr::Handler| i64::from(handler.depth + 1) + i64::from(handler.push_offset);
            pending.extend(located.handler.map(|handler| (handler.target, caught(handler))));
        }
    }
}

#[test]
fn a_function_from_3_14_is_the_one_from_3_11_but_for_where_nulls_and_constants_lie() {
    use Instr::*;
    let affine = |fixture| samples(fixture)[0].decoded.instrs.iter().map(|located| located.instr).collect::<Vec<_>>();
    let end = [LoadLocal(1), Call { args: 1, keywords: None }, Binary { op: BinaryOp::Add, in_place: false }, Return];
    let in_3_11 = [
        &[Nop, LoadLocal(0), LoadMethod(0), LoadLocal(1), LoadConst(1), LoadConst(0), BuildSlice(2), GetItem][..],
        &[LoadConst(2), Call { args: 2, keywords: Some(3) }, PushNull, LoadGlobal(1)],
        &end,
    ];
    let in_3_14 = [
        &[Nop, LoadLocal(0), LoadAttr(0), PushNull, LoadLocal(1), LoadConst(0), GetItem][..],
        &[LoadSmallInt(2), Call { args: 2, keywords: Some(1) }, LoadGlobal(1), PushNull],
        &end,
    ];
    assert_eq!(affine(FIXTURES[0]), in_3_11.concat());
    assert_eq!(affine(FIXTURES[3]), in_3_14.concat());
}

#[test]
fn locals_are_live_until_their_last_read_and_through_handlers() {
    for samples in FIXTURES.map(samples) {
        let live = |function: &str, instr: fn(Instr) -> bool| {
            let decoded = &samples.iter().find(|sample| sample.name.starts_with(function)).unwrap().decoded;
            let at = decoded.instrs.iter().position(|located| instr(located.instr)).unwrap();
            let slots = decoded.slots.iter().zip(live_slots(decoded, at as u32));
            slots.filter(|(_, is_live)| *is_live).map(|(name, _)| name.as_str()).collect::<Vec<_>>()
        };
        assert_eq!(live("affine", |instr| matches!(instr, Instr::Call { .. })), ["x"]);
        assert_eq!(live("handlers", |instr| instr == Instr::Raise(1)), ["manager"]);
        assert_eq!(live("Child.get", |instr| instr == Instr::Return), ["self", "__class__"]);
    }
}

#[test]
fn an_unknown_version_is_refused() {
    let error = decode_raw(&RawCode { minor_version: 10, ..RawCode::default() }).unwrap_err();
    assert_eq!(error, "the bytecode of Python 3.10 is not known");
}
