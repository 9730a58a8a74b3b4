//! The C functions that may be run for real while tracing, and what each does with its arguments.

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;

use self::Use::{
    Callback, Changed, Contents, Fresh, Held, Index, Iterable, Key, Keys, LaterIterable, Plain, PlainCallback,
    Predicate, PredicateOrNone, Scalar, ScalarOrCount, Text, TextParts, Value,
};
use super::NativeCall;
use crate::known::inherits;

/// What a function does with an argument, and so how that must be prepared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// Only stores or returns it.
    Held,
    /// May look at all of it, to any depth.
    Plain,
    /// The same, but of a subclass of a number or string it takes only the builtin value.
    Value,
    /// Reads a container's items, without looking into them.
    Contents,
    /// Changes them.
    Changed,
    /// Uses the C state of an object that the traced code made, such as an iterator.
    Fresh,
    /// Takes the C value of a number or string, which may be of a subclass.
    Scalar,
    /// The same, but it may also call an object's `__index__`.
    ScalarOrCount,
    /// Writes it as text.
    Text,
    /// The same, or its items if it is any kind of tuple.
    TextParts,
    /// An index or a slice.
    Index,
    Iterable,
    /// An iterable that it asks for an iterator only when it gets there.
    LaterIterable,
    Key,
    /// An iterable whose items it hashes.
    Keys,
    Callback,
    /// A callback whose result it tests for truth.
    Predicate,
    /// The same, where `None` tests the item itself.
    PredicateOrNone,
    /// A callback whose result it looks at.
    PlainCallback,
}

/// The uses of the positional arguments, the receiver included. The last one goes for any further arguments.
pub struct Signature(&'static [Use]);

impl Signature {
    pub fn positional(&self, position: usize) -> Use {
        self.0[position.min(self.0.len() - 1)]
    }

    pub fn keyword(&self, name: &str) -> Use {
        match name {
            _ if self.0.iter().all(|usage| matches!(usage, Held | Fresh)) => Held,
            _ if self.0 == [Plain] && name != "key" => Plain,
            _ if self.0 == [Scalar, Text] => Text,
            "iterable" => Iterable,
            "key" | "repl" => PlainCallback,
            "fillvalue" | "object" => Held,
            _ => Plain,
        }
    }
}

pub fn signature(call: &NativeCall<'_, '_>) -> Option<Signature> {
    let (owner, method) = (call.owner, call.method);
    let uses: &[Use] = match owner {
        _ if method == "__class_getitem__" => &[Held],
        "builtins.int" | "builtins.bool" | "builtins.float" | "builtins.complex" | "builtins.str"
        | "builtins.bytes" => scalar(owner, method),
        "builtins.list" | "builtins.tuple" | "collections.deque" | "torch.Size" => sequence(owner, method)?,
        "builtins.set" | "builtins.frozenset" | "builtins.dict_keys" | "builtins.odict_keys" => set(owner, method)?,
        "builtins.dict" | "collections.OrderedDict" | "collections.defaultdict" => dict(method)?,
        "builtins.range" | "builtins.slice" | "builtins.NoneType" | "builtins.ellipsis" | "re.Match"
            if method != "__new__" =>
        {
            &[Plain]
        }
        "re.Pattern" if method.starts_with("sub") => &[Plain, PlainCallback, Value],
        "builtins.bytearray" if method == "__new__" => &[Held],
        "builtins.bytearray" if !method.contains("reduce") => &[Fresh, Plain],
        "_functools" if method == "cmp_to_key" => &[PlainCallback],
        "functools.KeyWrapper" | "_heapq" => &[Fresh],
        "math" if matches!(method, "fsum" | "dist" | "sumprod") => &[Keys],
        "math" | "re.Pattern" | "cmath" | "unicodedata" | "_struct" | "_string" => &[Value],
        "builtins" if matches!(method, "ascii" | "bin" | "chr" | "hex" | "oct" | "ord" | "pow" | "sorted") => &[Plain],
        "builtins" if matches!(method, "sum" | "min" | "max") => &[Plain],
        "sys" if method == "intern" => &[Plain],
        "posix" if matches!(method, "_path_normpath" | "_path_splitroot_ex") => &[Plain],
        "torch.dtype" | "torch.device" | "torch.layout" | "torch.memory_format" | "torch.finfo" | "torch.iinfo"
            if method.starts_with("__") && method != "__new__" =>
        {
            &[Scalar]
        }
        "builtins.type" | "types.UnionType" | "typing.Union" | "types.GenericAlias"
            if matches!(method, "__or__" | "__ror__") =>
        {
            &[Held]
        }
        _ if method == "__new__" => constructor(call)?,
        "builtins.object" | "builtins.property" | "builtins.classmethod" | "builtins.staticmethod"
            if method == "__init__" =>
        {
            &[Held]
        }
        "types.SimpleNamespace" if method == "__init__" && call.args.positional.len() == 1 => &[Fresh, Held],
        _ if matches!(method, "__iter__" | "__next__" | "__len__" | "__reversed__" | "__length_hint__")
            && is_lazy(owner) =>
        {
            &[Fresh]
        }
        _ if matches!(method, "__init__" | "with_traceback" | "add_note") && of_exception(call, "__objclass__") => {
            &[Fresh, Held]
        }
        _ => return None,
    };
    Some(Signature(uses))
}

/// Iterators and views.
fn is_lazy(owner: &str) -> bool {
    let endings = ["iterator", "Iterator", "_values", "_items", ".enumerate", ".zip", ".map", ".filter", ".reversed"];
    owner.starts_with("itertools.") || endings.iter().any(|ending| owner.ends_with(ending))
}

fn of_exception(call: &NativeCall<'_, '_>, link: &str) -> bool {
    call.callee.getattr(link).is_ok_and(|class| inherits(&class, &class.py().get_type::<PyBaseException>()))
}

fn scalar(owner: &str, method: &str) -> &'static [Use] {
    match method {
        "__new__" | "from_bytes" | "fromhex" => &[Held, Plain],
        "join" => &[Scalar, Keys],
        "format" | "format_map" => &[Scalar, Text],
        "__mod__" if matches!(owner, "builtins.str" | "builtins.bytes") => &[Scalar, TextParts],
        "translate" | "maketrans" | "hex" => &[Plain],
        "__getitem__" => &[Scalar, Index],
        "__mul__" | "__rmul__" if matches!(owner, "builtins.str" | "builtins.bytes") => &[Scalar, Index],
        _ if matches!(method, "__round__" | "__contains__") || !method.starts_with("__") => &[ScalarOrCount],
        _ => &[Scalar],
    }
}

fn sequence(owner: &str, method: &str) -> Option<&'static [Use]> {
    Some(match method {
        "__new__" if matches!(owner, "builtins.list" | "collections.deque") => &[Held],
        "__new__" => &[Held, Iterable, Plain],
        "__init__" => &[Changed, Iterable, Plain],
        "__len__" | "__iter__" | "__reversed__" | "__add__" | "__radd__" | "copy" | "__copy__" | "__getnewargs__" => {
            &[Contents]
        }
        "__getitem__" | "__mul__" | "__rmul__" => &[Contents, Index],
        "__setitem__" | "insert" => &[Changed, Index, Held],
        "__delitem__" | "__imul__" | "pop" | "popleft" | "rotate" | "clear" | "reverse" => &[Changed, Index],
        "append" | "appendleft" => &[Changed, Held],
        "extend" | "extendleft" | "__iadd__" => &[Changed, Iterable],
        "__eq__" | "__ne__" | "__lt__" | "__le__" | "__gt__" | "__ge__" | "__contains__" | "index" | "count"
        | "__repr__" => &[Plain],
        "__hash__" => &[Key],
        _ => return None,
    })
}

fn set(owner: &str, method: &str) -> Option<&'static [Use]> {
    Some(match method {
        "__new__" if owner == "builtins.set" => &[Held],
        "__new__" => &[Held, Keys],
        "add" | "discard" | "remove" | "pop" | "clear" => &[Changed, Key],
        "__init__" | "update" | "difference_update" | "intersection_update" | "symmetric_difference_update" => {
            &[Changed, Keys]
        }
        "__ior__" | "__iand__" | "__isub__" | "__ixor__" => &[Changed, Contents],
        "union" | "intersection" | "difference" | "symmetric_difference" | "issubset" | "issuperset" | "isdisjoint" => {
            &[Contents, Keys]
        }
        "__contains__" => &[Contents, Key],
        "__len__" | "__iter__" | "__reversed__" | "copy" | "__hash__" => &[Contents],
        "__or__" | "__and__" | "__sub__" | "__xor__" | "__ror__" | "__rand__" | "__rsub__" | "__rxor__" => {
            if owner.ends_with("keys") { &[Contents, Keys] } else { &[Contents] }
        }
        "__eq__" | "__ne__" | "__lt__" | "__le__" | "__gt__" | "__ge__" => &[Contents],
        "__repr__" => &[Plain],
        _ => return None,
    })
}

fn dict(method: &str) -> Option<&'static [Use]> {
    Some(match method {
        "__new__" => &[Held],
        "keys" | "values" | "items" | "__iter__" | "__reversed__" => &[Contents],
        "clear" | "popitem" => &[Changed, Plain],
        "move_to_end" => &[Changed, Key, Plain],
        "__repr__" => &[Plain],
        _ => return None,
    })
}

fn constructor(call: &NativeCall<'_, '_>) -> Option<&'static [Use]> {
    Some(match call.owner {
        "builtins.object"
        | "builtins.slice"
        | "builtins.property"
        | "builtins.classmethod"
        | "builtins.staticmethod" => &[Held],
        "builtins.method" | "builtins.cell" | "types.SimpleNamespace" | "types.GenericAlias" => &[Held],
        "functools.partial" | "operator.itemgetter" | "operator.attrgetter" | "operator.methodcaller" => &[Held],
        "builtins.range" => &[Held, Index],
        "itertools.count" => &[Held, Plain],
        "itertools.chain" => &[Held, LaterIterable],
        "builtins.zip" | "itertools.product" | "itertools.zip_longest" => &[Held, Iterable],
        "itertools.cycle" | "itertools.pairwise" => &[Held, Iterable],
        "itertools.batched" => &[Held, Iterable, Index],
        "builtins.enumerate" | "itertools.islice" | "itertools.permutations" => &[Held, Iterable, Index],
        "itertools.combinations" | "itertools.combinations_with_replacement" => &[Held, Iterable, Index],
        "builtins.map" => &[Held, Callback, Iterable],
        "builtins.filter" | "itertools.filterfalse" => &[Held, PredicateOrNone, Iterable],
        "itertools.takewhile" | "itertools.dropwhile" => &[Held, Predicate, Iterable],
        "itertools.repeat" => &[Held, Held, Index],
        "itertools.groupby" => &[Held, Iterable, PlainCallback],
        "builtins.reversed" => &[Held, Contents],
        _ if of_exception(call, "__self__") => &[Held],
        _ => return None,
    })
}
