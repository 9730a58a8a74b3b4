//! What each of CPython's opcodes means. Jump targets leave here as byte offsets.

use super::Unit;
use crate::instr::{BinaryOp, CompareOp, Conversion, Instr, Test, UnaryOp};

/// The arguments of `LOAD_COMMON_CONSTANT` for `tuple`, `all`, `any`, `list` and `set`.
const INLINED_BUILTINS: std::ops::RangeInclusive<u32> = 2..=6;
/// An argument of `CALL_INTRINSIC_1`.
const STOP_ITERATION_ERROR: u32 = 3;

/// The instructions for the unit at `position`, and how many units they stand for.
pub(super) fn translate(version: u8, units: &[Unit], position: usize) -> (Vec<Instr>, usize) {
    let rest = &units[position..];
    let starts_with = |names: &[&str]| rest.iter().map(|unit| unit.name).take(names.len()).eq(names.iter().copied());
    let call = |length: usize, keywords| (vec![Instr::Call { args: rest[length - 1].arg, keywords }], length);
    let unit = rest[0];
    if starts_with(&["KW_NAMES", "PRECALL", "CALL"]) {
        call(3, Some(unit.arg))
    } else if starts_with(&["KW_NAMES", "CALL"]) || starts_with(&["LOAD_CONST", "CALL_KW"]) {
        call(2, Some(unit.arg))
    } else if starts_with(&["PRECALL", "CALL"]) {
        call(2, None)
    } else if starts_with(&["COPY", "LOAD_SPECIAL", "SWAP", "SWAP", "LOAD_SPECIAL", "CALL"]) && rest[1].arg == 1 {
        // From 3.14 on, `__exit__` waits in two call slots.
        (vec![Instr::EnterWith, Instr::PushNull, Instr::Swap(2)], 6)
    } else if starts_with(&["COPY", "LOAD_COMMON_CONSTANT", "IS_OP", "POP_JUMP_IF_FALSE"])
        && INLINED_BUILTINS.contains(&rest[1].arg)
    {
        // This chooses between a loop that stands for a call such as `all(...)`, and that call.
        (vec![Instr::Jump(rest[3].end + 2 * rest[3].arg)], 4)
    } else if unit.name == "MAKE_FUNCTION" && version >= 13 {
        let parts = rest[1..].iter().take_while(|unit| unit.name == "SET_FUNCTION_ATTRIBUTE");
        (vec![Instr::MakeFunction(parts.clone().map(|unit| unit.arg).sum())], 1 + parts.count())
    } else if let Some(instr) = jump(version, units, unit).or_else(|| single(version, unit)) {
        (if version >= 15 { with_index(unit, instr) } else { vec![instr] }, 1)
    } else {
        (several(version, unit).unwrap_or_else(|| vec![Instr::Other(unit.name)]), 1)
    }
}

/// Whether this starts one of the handlers that 3.12 added to generators. What they do is up to whoever runs one.
pub(super) fn tends_generator(unit: &Unit) -> bool {
    matches!((unit.name, unit.arg), ("CLEANUP_THROW", _) | ("CALL_INTRINSIC_1", STOP_ITERATION_ERROR))
}

/// From 3.15 on, an index lies above what a loop walks. It is null for a real iterator, which ours always is.
fn with_index(unit: Unit, instr: Instr) -> Vec<Instr> {
    match (unit.name, unit.arg) {
        ("GET_ITER", 0) => vec![instr, Instr::PushNull],
        ("FOR_ITER", _) => vec![Instr::Pop, instr, Instr::PushNull, Instr::Swap(2)],
        ("POP_ITER", _) => vec![Instr::Pop, instr],
        _ => vec![instr],
    }
}

fn jump(version: u8, units: &[Unit], unit: Unit) -> Option<Instr> {
    let distance = unit.arg.wrapping_mul(2);
    let (ahead, back) = (unit.end.wrapping_add(distance), unit.end.wrapping_sub(distance));
    // Later versions jump to instructions that clean the stack, which ours do for themselves.
    let past = |cleaners: usize| {
        let target = units.partition_point(|unit| unit.start < ahead);
        units.get(target + cleaners).map(|unit| unit.start)
    };
    Some(match unit.name {
        "JUMP_FORWARD" => Instr::Jump(ahead),
        "JUMP_BACKWARD" | "JUMP_BACKWARD_NO_INTERRUPT" => Instr::Jump(back),
        "POP_JUMP_IF_TRUE" | "POP_JUMP_FORWARD_IF_TRUE" => Instr::JumpIf(Test::True, ahead),
        "POP_JUMP_IF_FALSE" | "POP_JUMP_FORWARD_IF_FALSE" => Instr::JumpIf(Test::False, ahead),
        "POP_JUMP_IF_NONE" | "POP_JUMP_FORWARD_IF_NONE" => Instr::JumpIf(Test::None, ahead),
        "POP_JUMP_IF_NOT_NONE" | "POP_JUMP_FORWARD_IF_NOT_NONE" => Instr::JumpIf(Test::NotNone, ahead),
        "POP_JUMP_BACKWARD_IF_TRUE" => Instr::JumpIf(Test::True, back),
        "POP_JUMP_BACKWARD_IF_FALSE" => Instr::JumpIf(Test::False, back),
        "POP_JUMP_BACKWARD_IF_NONE" => Instr::JumpIf(Test::None, back),
        "POP_JUMP_BACKWARD_IF_NOT_NONE" => Instr::JumpIf(Test::NotNone, back),
        "JUMP_IF_TRUE_OR_POP" => Instr::JumpIfOrPop(true, ahead),
        "JUMP_IF_FALSE_OR_POP" => Instr::JumpIfOrPop(false, ahead),
        "FOR_ITER" => Instr::ForIter(past(usize::from(version >= 12) + usize::from(version >= 13))?),
        "SEND" => Instr::Send(past(usize::from(version >= 12))?),
        _ => return None,
    })
}

fn single(version: u8, Unit { name, arg, .. }: Unit) -> Option<Instr> {
    Some(match name {
        "NOP" | "RESUME" | "NOT_TAKEN" => Instr::Nop,
        "POP_TOP" | "POP_ITER" => Instr::Pop,
        "END_FOR" if version >= 13 => Instr::Pop,
        "PUSH_NULL" => Instr::PushNull,
        "COPY" => Instr::Copy(arg),
        "SWAP" => Instr::Swap(arg),
        "LOAD_CONST" => Instr::LoadConst(arg),
        "LOAD_SMALL_INT" => Instr::LoadSmallInt(arg as i32),
        "LOAD_ASSERTION_ERROR" => Instr::LoadBuiltin("AssertionError"),
        "LOAD_BUILD_CLASS" => Instr::LoadBuiltin("__build_class__"),
        "LOAD_COMMON_CONSTANT" => common_constant(arg)?,
        "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_FAST_BORROW" | "LOAD_CLOSURE" => Instr::LoadLocal(arg),
        "LOAD_FAST_AND_CLEAR" => Instr::TakeLocal(arg),
        "STORE_FAST" => Instr::StoreLocal(arg),
        "DELETE_FAST" => Instr::DeleteLocal(arg),
        "MAKE_CELL" => Instr::MakeCell(arg),
        "COPY_FREE_VARS" => Instr::CopyFreeVars(arg),
        "LOAD_DEREF" => Instr::LoadCell(arg),
        "STORE_DEREF" => Instr::StoreCell(arg),
        "DELETE_DEREF" => Instr::DeleteCell(arg),
        "STORE_GLOBAL" => Instr::StoreGlobal(arg),
        "DELETE_GLOBAL" => Instr::DeleteGlobal(arg),
        "LOAD_ATTR" if version == 11 => Instr::LoadAttr(arg),
        "LOAD_METHOD" => Instr::LoadMethod(arg),
        "STORE_ATTR" => Instr::StoreAttr(arg),
        "DELETE_ATTR" => Instr::DeleteAttr(arg),
        "BINARY_SUBSCR" => Instr::GetItem,
        "STORE_SUBSCR" => Instr::SetItem,
        "DELETE_SUBSCR" => Instr::DeleteItem,
        "UNARY_POSITIVE" => Instr::Unary(UnaryOp::Positive),
        "UNARY_NEGATIVE" => Instr::Unary(UnaryOp::Negative),
        "UNARY_INVERT" => Instr::Unary(UnaryOp::Invert),
        "UNARY_NOT" => Instr::Unary(UnaryOp::Not),
        "TO_BOOL" => Instr::Unary(UnaryOp::Truth),
        "BINARY_OP" => binary(arg)?,
        "IS_OP" => Instr::Is { negated: arg != 0 },
        "CONTAINS_OP" => Instr::Contains { negated: arg != 0 },
        "BUILD_TUPLE" => Instr::BuildTuple(arg),
        "BUILD_LIST" => Instr::BuildList(arg),
        "BUILD_SET" => Instr::BuildSet(arg),
        "BUILD_MAP" => Instr::BuildDict(arg),
        "BUILD_CONST_KEY_MAP" => Instr::BuildDictFromKeys(arg),
        "BUILD_STRING" => Instr::BuildString(arg),
        "BUILD_SLICE" => Instr::BuildSlice(arg),
        "LIST_APPEND" => Instr::ListAppend(arg),
        "LIST_EXTEND" => Instr::ListExtend(arg),
        "SET_ADD" => Instr::SetAdd(arg),
        "SET_UPDATE" => Instr::SetUpdate(arg),
        "MAP_ADD" => Instr::DictAdd(arg),
        "DICT_UPDATE" => Instr::DictUpdate { depth: arg, unique: false },
        "DICT_MERGE" => Instr::DictUpdate { depth: arg, unique: true },
        "LIST_TO_TUPLE" => Instr::ListToTuple,
        "UNPACK_SEQUENCE" => Instr::Unpack(arg),
        "UNPACK_EX" => Instr::UnpackStar { before: arg & 0xff, after: arg >> 8 },
        "FORMAT_VALUE" => Instr::Format { conversion: conversion(arg), has_spec: arg & 4 != 0 },
        "CONVERT_VALUE" => Instr::Format { conversion: conversion(arg), has_spec: false },
        "FORMAT_SIMPLE" => Instr::Format { conversion: Conversion::None, has_spec: false },
        "FORMAT_WITH_SPEC" => Instr::Format { conversion: Conversion::None, has_spec: true },
        "GET_ITER" | "GET_YIELD_FROM_ITER" => Instr::GetIter,
        "CALL" => Instr::Call { args: arg, keywords: None },
        "CALL_FUNCTION_EX" => Instr::CallUnpacked { has_keywords: version >= 14 || arg & 1 != 0 },
        "CALL_INTRINSIC_1" => match arg {
            5 => Instr::Unary(UnaryOp::Positive),
            6 => Instr::ListToTuple,
            _ => return None,
        },
        "MAKE_FUNCTION" => Instr::MakeFunction(arg),
        "RETURN_VALUE" => Instr::Return,
        "RETURN_GENERATOR" => Instr::ReturnGenerator,
        "YIELD_VALUE" => Instr::Yield,
        "RAISE_VARARGS" => Instr::Raise(arg),
        "RERAISE" => Instr::Reraise,
        "PUSH_EXC_INFO" => Instr::PushHandled,
        "POP_EXCEPT" => Instr::PopHandled,
        "CHECK_EXC_MATCH" => Instr::ExceptionMatches,
        "BEFORE_WITH" => Instr::EnterWith,
        "WITH_EXCEPT_START" if version < 14 => Instr::ExitWithException,
        // From 3.15 on, two bits say whether it is lazy, which in a function it never is.
        "IMPORT_NAME" => Instr::Import(if version >= 15 { arg >> 2 } else { arg }),
        "IMPORT_FROM" => Instr::ImportFrom(arg),
        "GET_LEN" => Instr::GetLen,
        "MATCH_MAPPING" => Instr::MatchMapping,
        "MATCH_SEQUENCE" => Instr::MatchSequence,
        "MATCH_KEYS" => Instr::MatchKeys,
        "MATCH_CLASS" => Instr::MatchClass(arg),
        _ => return None,
    })
}

fn several(version: u8, Unit { name, arg, .. }: Unit) -> Option<Vec<Instr>> {
    let (high, low, for_call) = (arg >> 4, arg & 15, arg & 1 != 0);
    // From 3.13 on, the null of a call lies above the callee.
    let attribute = |name| match (for_call, version >= 13) {
        (false, _) => vec![Instr::LoadAttr(name)],
        (true, false) => vec![Instr::LoadMethod(name)],
        (true, true) => vec![Instr::LoadAttr(name), Instr::PushNull],
    };
    let swap_with_deeper = |depth| [Instr::Swap(depth), Instr::Swap(depth + 1), Instr::Swap(depth)];
    Some(match name {
        "LOAD_GLOBAL" if !for_call => vec![Instr::LoadGlobal(arg >> 1)],
        "LOAD_GLOBAL" if version >= 13 => vec![Instr::LoadGlobal(arg >> 1), Instr::PushNull],
        "LOAD_GLOBAL" => vec![Instr::PushNull, Instr::LoadGlobal(arg >> 1)],
        "LOAD_ATTR" => attribute(arg >> 1),
        // `super`, the class and `self` lie as a callee, its own `self` and one argument do.
        "LOAD_SUPER_ATTR" => [vec![Instr::Call { args: 1, keywords: None }], attribute(arg >> 2)].concat(),
        "LOAD_FAST_LOAD_FAST" | "LOAD_FAST_BORROW_LOAD_FAST_BORROW" => {
            vec![Instr::LoadLocal(high), Instr::LoadLocal(low)]
        }
        "STORE_FAST_LOAD_FAST" => vec![Instr::StoreLocal(high), Instr::LoadLocal(low)],
        "STORE_FAST_STORE_FAST" => vec![Instr::StoreLocal(high), Instr::StoreLocal(low)],
        "BINARY_SLICE" => vec![Instr::BuildSlice(2), Instr::GetItem],
        "STORE_SLICE" => vec![Instr::BuildSlice(2), Instr::SetItem],
        "RETURN_CONST" => vec![Instr::LoadConst(arg), Instr::Return],
        "END_FOR" => vec![Instr::Pop, Instr::Pop],
        "END_SEND" => vec![Instr::Swap(2), Instr::Pop],
        "WITH_EXCEPT_START" => [&swap_with_deeper(4)[..], &[Instr::ExitWithException], &swap_with_deeper(5)].concat(),
        "COMPARE_OP" => comparison(version, arg)?,
        _ => return None,
    })
}

fn common_constant(arg: u32) -> Option<Instr> {
    const NAMES: [&str; 8] = ["AssertionError", "NotImplementedError", "tuple", "all", "any", "list", "set", "None"];
    Some(match arg {
        8 => Instr::BuildString(0),
        9 => Instr::LoadBuiltin("True"),
        10 => Instr::LoadBuiltin("False"),
        11 => Instr::LoadSmallInt(-1),
        _ => Instr::LoadBuiltin(NAMES.get(arg as usize)?),
    })
}

fn binary(arg: u32) -> Option<Instr> {
    use BinaryOp::*;
    const OPS: [BinaryOp; 13] = [
        Add,
        And,
        FloorDivide,
        LeftShift,
        MatrixMultiply,
        Multiply,
        Remainder,
        Or,
        Power,
        RightShift,
        Subtract,
        TrueDivide,
        Xor,
    ];
    match arg {
        0..26 => Some(Instr::Binary { op: OPS[arg as usize % OPS.len()], in_place: arg as usize >= OPS.len() }),
        26 => Some(Instr::GetItem),
        _ => None,
    }
}

fn comparison(version: u8, arg: u32) -> Option<Vec<Instr>> {
    use CompareOp::*;
    let (kind, to_bool) = match version {
        11 => (arg, false),
        12 => (arg >> 4, false),
        _ => (arg >> 5, arg & 16 != 0),
    };
    let compare = Instr::Compare(*[Lt, Le, Eq, Ne, Gt, Ge].get(kind as usize)?);
    Some(if to_bool { vec![compare, Instr::Unary(UnaryOp::Truth)] } else { vec![compare] })
}

fn conversion(arg: u32) -> Conversion {
    [Conversion::None, Conversion::Str, Conversion::Repr, Conversion::Ascii][arg as usize & 3]
}
