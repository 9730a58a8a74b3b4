//! One instruction set for every CPython version.
//!
//! Stack effects are written bottom to top. A call has two slots under its arguments, of which one may be
//! null; those that are not are the callee and then its `self`.

/// A position in [`Decoded::instrs`].
pub type Label = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnaryOp {
    Positive,
    Negative,
    Invert,
    Not,
    /// `bool(x)`.
    Truth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BinaryOp {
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompareOp {
    Lt,
    Le,
    Eq,
    Ne,
    Gt,
    Ge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    True,
    False,
    None,
    NotNone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conversion {
    None,
    Str,
    Repr,
    Ascii,
}

/// A `u32` is a position: in `co_consts` for constants, in `co_names` for names, and among locals, cells and
/// free variables together for slots. Depths count from 1 at the top of the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instr {
    Nop,
    Pop,
    PushNull,
    Copy(u32),
    Swap(u32),
    LoadConst(u32),
    LoadSmallInt(i32),
    /// Pushes the builtin of this name, whatever the globals hold.
    LoadBuiltin(&'static str),
    /// On a cell's slot this pushes the cell itself.
    LoadLocal(u32),
    /// Pushes the local, or null if it is unbound, and unbinds it.
    TakeLocal(u32),
    /// Storing null unbinds.
    StoreLocal(u32),
    DeleteLocal(u32),
    MakeCell(u32),
    /// Copies the function's closure into the last slots.
    CopyFreeVars(u32),
    LoadCell(u32),
    StoreCell(u32),
    DeleteCell(u32),
    LoadGlobal(u32),
    StoreGlobal(u32),
    DeleteGlobal(u32),
    LoadAttr(u32),
    /// `object` to `null, attribute`.
    LoadMethod(u32),
    /// Pops `value, object`.
    StoreAttr(u32),
    DeleteAttr(u32),
    GetItem,
    /// Pops `value, container, key`.
    SetItem,
    DeleteItem,
    Unary(UnaryOp),
    Binary {
        op: BinaryOp,
        in_place: bool,
    },
    Compare(CompareOp),
    Is {
        negated: bool,
    },
    Contains {
        negated: bool,
    },
    BuildTuple(u32),
    BuildList(u32),
    BuildSet(u32),
    /// From this many key and value pairs.
    BuildDict(u32),
    /// From this many values, under a tuple of keys.
    BuildDictFromKeys(u32),
    BuildString(u32),
    BuildSlice(u32),
    /// These six pop their operands, then add to the container at this depth.
    ListAppend(u32),
    ListExtend(u32),
    SetAdd(u32),
    SetUpdate(u32),
    DictAdd(u32),
    DictUpdate {
        depth: u32,
        unique: bool,
    },
    ListToTuple,
    /// The first item ends on top.
    Unpack(u32),
    UnpackStar {
        before: u32,
        after: u32,
    },
    /// `value` or `value, spec` to a string.
    Format {
        conversion: Conversion,
        has_spec: bool,
    },
    Jump(Label),
    /// Pops, and jumps if the test holds.
    JumpIf(Test, Label),
    /// Jumps and keeps the value if its truth is this. Otherwise pops it.
    JumpIfOrPop(bool, Label),
    GetIter,
    /// Pushes the next item, or pops the iterator and jumps.
    ForIter(Label),
    /// `keywords` is the constant that names the last arguments.
    Call {
        args: u32,
        keywords: Option<u32>,
    },
    /// Two call slots, an iterable of arguments, and a dict or null if `has_keywords`.
    CallUnpacked {
        has_keywords: bool,
    },
    /// Pops the code, then, for each bit of 8, 16, 4, 2 and 1 that is set: closure, `__annotate__`, annotations,
    /// keyword defaults, defaults.
    MakeFunction(u32),
    Return,
    /// Ends a generator function's call. The generator starts at the next instruction, with `None` pushed.
    ReturnGenerator,
    Yield,
    /// `receiver, value` to `receiver, yielded`, or to `returned` and a jump.
    Send(Label),
    /// With this many operands: none, the exception, or it and its cause.
    Raise(u32),
    /// Raises the exception on top again.
    Reraise,
    /// `exception` to `previous, exception`, and starts handling it.
    PushHandled,
    /// Pops `previous`, and goes back to handling that.
    PopHandled,
    /// `exception, class` to `exception, matches`.
    ExceptionMatches,
    /// `manager` to `bound __exit__, result of __enter__`.
    EnterWith,
    /// Calls the `__exit__` at depth 4 for the exception on top, and pushes the result.
    ExitWithException,
    /// `level, fromlist` to a module.
    Import(u32),
    /// Pushes an attribute of the module on top.
    ImportFrom(u32),
    /// These three look at the top and push an answer.
    GetLen,
    MatchMapping,
    MatchSequence,
    /// `subject, keys` stay; pushes a tuple of values or `None`.
    MatchKeys,
    /// `subject, class, keyword names` to a tuple of attributes or `None`, with this many positional patterns.
    MatchClass(u32),
    /// Has no counterpart here. Holds CPython's name for it.
    Other(&'static str),
}

/// Where an exception goes: cut the stack to `depth`, push an int if `push_offset`, push the exception, jump.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handler {
    pub target: Label,
    pub depth: u32,
    pub push_offset: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Located {
    pub instr: Instr,
    pub line: u32,
    pub handler: Option<Handler>,
    /// The byte offset at which CPython can take over with the same stack, if there is one.
    pub offset: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Decoded {
    pub instrs: Vec<Located>,
    /// The names of locals, cells and free variables, by slot.
    pub slots: Vec<String>,
    /// By slot: whether it can be read with no instruction naming it, as a cell or through `locals()`.
    pub always_live: Vec<bool>,
}

impl Decoded {
    /// Whether a turn of a `for` loop starts here.
    pub fn starts_turn(&self, at: Label) -> bool {
        let mut later = self.instrs.iter().skip(at as usize);
        let whole = later.next().into_iter().chain(later.take_while(|located| located.offset.is_none()));
        whole.map(|located| located.instr).any(|instr| matches!(instr, Instr::ForIter(_)))
    }
}
