//! Hashes, names, resumption and the frame hook, on the interpreter that the crate is built for.

use std::cell::RefCell;
use std::ffi::CStr;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use stoker_cpython::hook::{Decision, Starting, with_hook};
use stoker_cpython::instr::Instr;
use stoker_cpython::{Obj, Suspended, code_hash, decode, minor_version, native_name};

/// Runs `source`, then `test` with a function that evaluates expressions beside it.
fn with_module(source: &CStr, test: impl for<'py> FnOnce(&dyn Fn(&CStr) -> Obj<'py>)) {
    Python::initialize();
    Python::attach(|py| {
        let globals = PyDict::new(py);
        py.run(source, Some(&globals), None).unwrap();
        test(&|expression| py.eval(expression, Some(&globals), None).unwrap());
    });
}

#[test]
fn a_hash_follows_behaviour_and_not_position() {
    with_module(c"", |eval| {
        let hash = |function: &CStr| code_hash(&eval(function).getattr("__code__").unwrap());
        assert_eq!(hash(c"lambda x: x in {'a', 'b', 1}"), hash(c"(\n\nlambda x: x in {'b', 1, 'a'})"));
        assert_ne!(hash(c"lambda: 0.0"), hash(c"lambda: -0.0"));
        assert_ne!(hash(c"lambda: 1"), hash(c"lambda: True"));
        assert_ne!(hash(c"lambda: lambda: 1"), hash(c"lambda: lambda: 2"));
        assert_ne!(hash(c"lambda x: x"), hash(c"lambda *x: x"));
    });
}

#[test]
fn native_objects_have_names_and_others_do_not() {
    with_module(c"import math\n__name__ = 'user'\nclass Point(dict): __slots__ = 'x',", |eval| {
        let name = |expression: &CStr| native_name(&eval(expression));
        for (expression, expected) in [
            (c"len", "builtins.len"),
            (c"math.sqrt", "math.sqrt"),
            (c"int", "builtins.int"),
            (c"dict.get", "builtins.dict.get"),
            (c"int.__add__", "builtins.int.__add__"),
            (c"str.maketrans", "builtins.str.maketrans"),
            (c"object.__new__", "builtins.object.__new__"),
            (c"dict.fromkeys", "builtins.dict.fromkeys"),
            (c"vars(dict)['fromkeys']", "builtins.dict.fromkeys (descriptor)"),
            (c"vars(type)['__name__']", "builtins.type.__name__"),
            (c"Point.x", "user.Point.x"),
        ] {
            assert_eq!(name(expression).as_deref(), Some(expected));
        }
        for expression in [c"Point", c"{}.get", c"int.mro", c"Point.fromkeys", c"lambda: 0", c"3"] {
            assert_eq!(name(expression), None, "{expression:?}");
        }
    });
}

const METHOD: &CStr = c"
class Base:
    def scale(self, x): return x * 10
class Child(Base):
    def scale(self, x, *rest, **named):
        shared = None
        try:
            return super().scale(abs(x) + (lambda: shared)()), sorted(locals())
        except TypeError as error:
            return error.__traceback__.tb_lineno
";

#[test]
fn cpython_finishes_a_frame_with_its_cells_stack_handlers_and_lines() {
    with_module(METHOD, |eval| {
        let finish = |shared: &CStr| {
            let function = eval(c"Child.scale");
            let code = function.getattr("__code__").unwrap();
            let decoded = decode(&code).unwrap();
            let at = decoded.instrs.iter().position(|located| located.line == 8).unwrap() as u32;
            let locals = decoded.slots.iter().map(|name| match name.as_str() {
                "self" => Some(eval(c"Child()")),
                "x" => Some(eval(c"-3")),
                "shared" => Some(eval(c"__import__('types').CellType").call1((eval(shared),)).unwrap()),
                _ => None,
            });
            Suspended { function, code, at, locals: locals.collect(), stack: Vec::new() }.finish().unwrap().to_string()
        };
        assert_eq!(finish(c"1"), "(40, ['__class__', 'self', 'shared', 'x'])");
        assert_eq!(finish(c"'text'"), "8");
    });
}

#[test]
fn cpython_finishes_a_call_whose_operands_wait_on_the_stack() {
    with_module(c"def call(f, x): return f(x, base=2) + 1", |eval| {
        let function = eval(c"call");
        let code = function.getattr("__code__").unwrap();
        let at = decode(&code).unwrap().instrs.iter().position(|located| matches!(located.instr, Instr::Call { .. }));
        let mut stack = vec![None, Some(eval(c"int")), Some(eval(c"'101'")), Some(eval(c"2"))];
        if minor_version() >= 13 {
            stack.swap(0, 1);
        }
        let frame = Suspended { function, code, at: at.unwrap() as u32, locals: vec![None, None], stack };
        assert_eq!(frame.finish().unwrap().to_string(), "6");
    });
}

const CALLERS: &CStr = c"
import threading
def leaf(x): return x
def taken(x): return leaf(x)
def sealed(x): return leaf(x)
def outer(x):
    thread = threading.Thread(target=leaf, args=(0,))
    thread.start(), thread.join()
    return taken(x), sealed(x), leaf(x)
";

#[test]
fn the_hook_sees_the_frames_of_its_own_thread_while_it_is_set() {
    with_module(CALLERS, |eval| {
        let (outer, seen) = (eval(c"outer"), RefCell::new(Vec::new()));
        let hook = |Starting { function, locals, .. }| {
            let name = function.getattr("__name__").unwrap().to_string();
            let decision = match name.as_str() {
                "taken" => Decision::Done(locals[0].as_ref().unwrap().neg()),
                "outer" | "leaf" => Decision::Run,
                "sealed" => Decision::RunUnhooked,
                _ => return Decision::RunUnhooked,
            };
            seen.borrow_mut().push(name);
            decision
        };
        let hooked = with_hook(outer.py(), Some(&hook), || outer.call1((5,))).unwrap().to_string();
        assert_eq!(outer.call1((5,)).unwrap().to_string(), "(5, 5, 5)");
        assert_eq!(hooked, "(-5, 5, 5)");
        assert_eq!(*seen.borrow(), ["outer", "taken", "sealed", "leaf"]);
    });
}
