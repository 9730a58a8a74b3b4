//! Loop IR: one fused kernel, for every back end.
//!
//! A kernel is a grid of independent points, which threads share out, and a body that runs at each point.
//! It holds no names and no user text, so equal kernels are equal bytes wherever they came from.
//!
//! Indices are [`Size`]s over the kernel's own symbols: first its integer parameters, then grid and loop
//! variables and [`Stmt::Index`] results. They count elements. No path through the body enters two vector
//! loops. Inside one, a register that depends on its variable holds a value for each lane.

mod lanes;
mod parse;
mod print;
mod verify;

use bincode::{Decode, Encode};
pub use lanes::Varying;
pub use parse::ParseError;
pub use verify::InvalidKernel;

use crate::{Compare, DType, Float, Size, Sym};

crate::index_type!(
    /// A value assigned once. It is visible in the rest of its block, and in blocks nested there.
    Reg, "x"
);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Memory {
    /// By position in [`Kernel::buffers`]. Two never overlap where either is written.
    Buffer(u32),
    /// By position in [`Kernel::scratch`]. Private to one grid point, and undefined at its start.
    Scratch(u32),
}

/// The operand has the result's type, except for `IsNan`, which gives a bool. From `Sqrt` on, floats only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Unary {
    Neg,
    Abs,
    /// Logical on bools, bitwise on integers.
    Not,
    Sqrt,
    Rsqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Tanh,
    Erf,
    Sin,
    Cos,
    Floor,
    Ceil,
    Trunc,
    /// Halves go to even.
    Round,
    IsNan,
}

/// Operands have the result's type. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers round towards zero. A zero divisor gives zero and never traps.
    Div,
    /// Takes the dividend's sign, as C's `%` and `fmod` do. An integer divisor of zero gives zero.
    Rem,
    /// Floats only.
    Pow,
    /// NaN in either operand gives NaN.
    Min,
    Max,
    And,
    Or,
    Xor,
    /// `I64` only: one unsigned word of Philox4x32-10, whose key is the first operand. From the top, the second has
    /// 2 bits that choose the word, 40 for the counter's low half, and 22 for its high half.
    Philox,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Expr {
    /// A constant of an integer type or bool.
    Int(i64),
    Float(Float),
    /// A float parameter by position, rounded to the register's type.
    Param(u32),
    /// An index as an `I64`.
    Index(Size),
    /// Has the memory's type. Where `mask` is false nothing is read, and the result is zero.
    Load {
        memory: Memory,
        index: Size,
        mask: Option<Reg>,
    },
    /// Converts as torch does. The only arithmetic on `F16` and `BF16` registers: they are computed as `F32`.
    Cast(Reg),
    Unary(Unary, Reg),
    Binary(Binary, Reg, Reg),
    Compare(Compare, Reg, Reg),
    Select {
        cond: Reg,
        then: Reg,
        otherwise: Reg,
    },
}

/// `Min` and `Max` spread NaN, and on bools they are all and any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Reduce {
    Sum,
    Product,
    Min,
    Max,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Loop {
    /// Runs from zero up to `extent`, which is the same in all lanes and may be zero or less.
    pub var: Sym,
    pub extent: Size,
    /// Iterations run side by side in lanes, so none may read what another wrote.
    pub vector: bool,
    /// Registers that start at the identity, take [`Stmt::Accumulate`] at any depth in the body, and are
    /// readable after the loop. Inside a vector loop each lane has its own result. Otherwise lanes are combined.
    pub reductions: Vec<(Reg, Reduce)>,
    pub body: Vec<Stmt>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Stmt {
    Let(Reg, Expr),
    /// Makes an `I64` register usable in indices. Outside `0..bound` the kernel fails and `var` is zero.
    /// Where `mask` is false, `var` is zero and nothing fails.
    Index {
        var: Sym,
        value: Reg,
        bound: Size,
        mask: Option<Reg>,
    },
    /// The kernel fails unless this bool is true. It may still run on to its end.
    Check(Reg),
    /// `value` has the memory's type. With `add`, lanes that share an index all count.
    Store {
        memory: Memory,
        index: Size,
        value: Reg,
        add: bool,
    },
    Accumulate {
        target: Reg,
        value: Reg,
    },
    Loop(Loop),
}

impl Expr {
    /// The registers that it reads.
    pub fn operands(&self) -> Vec<Reg> {
        match *self {
            Expr::Int(_) | Expr::Float(_) | Expr::Param(_) | Expr::Index(_) => Vec::new(),
            Expr::Load { mask, .. } => mask.into_iter().collect(),
            Expr::Cast(a) | Expr::Unary(_, a) => vec![a],
            Expr::Binary(_, a, b) | Expr::Compare(_, a, b) => vec![a, b],
            Expr::Select { cond, then, otherwise } => vec![cond, then, otherwise],
        }
    }
}

impl Reduce {
    /// The operation that takes in one more value.
    pub fn combine(self) -> Binary {
        match self {
            Reduce::Sum => Binary::Add,
            Reduce::Product => Binary::Mul,
            Reduce::Min => Binary::Min,
            Reduce::Max => Binary::Max,
        }
    }

    /// The result over no values, as a constant of that type.
    pub fn identity(self, dtype: DType) -> Expr {
        let (float, int) = match self {
            Reduce::Sum => (0.0, 0),
            Reduce::Product => (1.0, 1),
            Reduce::Min => (f64::INFINITY, *int_range(dtype).end()),
            Reduce::Max => (f64::NEG_INFINITY, *int_range(dtype).start()),
        };
        if dtype.is_float() { Expr::Float(float.into()) } else { Expr::Int(int) }
    }
}

fn int_range(dtype: DType) -> std::ops::RangeInclusive<i64> {
    let unused_bits = 64 - 8 * dtype.bytes().min(8);
    match dtype {
        DType::Bool => 0..=1,
        DType::U8 => 0..=255,
        _ => i64::MIN >> unused_bits..=i64::MAX >> unused_bits,
    }
}

/// What a register of an integer type or bool holds of `value`.
pub fn wrap_int(dtype: DType, value: i64) -> i64 {
    let unused_bits = 64 - 8 * dtype.bytes().min(8);
    match dtype {
        DType::Bool => i64::from(value != 0),
        DType::U8 => value & 255,
        _ => value << unused_bits >> unused_bits,
    }
}

/// Calls `visit` on each statement in order, a loop before its body.
pub fn visit_stmts<'a>(body: &'a [Stmt], visit: &mut impl FnMut(&'a Stmt)) {
    for stmt in body {
        visit(stmt);
        if let Stmt::Loop(inner) = stmt {
            visit_stmts(&inner.body, visit);
        }
    }
}

/// As machine code a kernel is the C function
///
/// ```c
/// int32_t name(void *const *buffers, const int64_t *ints, const double *reals,
///              int64_t begin, int64_t end, void *scratch);
/// ```
///
/// It runs the points `begin..end` of the grid in row-major order, and returns non-zero if it failed.
/// `scratch` is 64-byte aligned and holds [`Kernel::scratch_bytes`]. Buffers are aligned only to their elements.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Kernel {
    pub buffers: Vec<DType>,
    /// Symbols below this number are integer parameters.
    pub ints: u32,
    pub reals: u32,
    /// The number of symbols, parameters included.
    pub symbols: u32,
    /// The type of each register.
    pub regs: Vec<DType>,
    /// Types and lengths. Lengths depend on parameters alone, as grid extents do.
    pub scratch: Vec<(DType, Size)>,
    pub grid: Vec<(Sym, Size)>,
    pub body: Vec<Stmt>,
    /// Whether a GPU takes many launches of it as one. See [`crate::program::Launch::joins_previous`].
    pub is_listed: bool,
}

impl Kernel {
    /// A list holds the arguments of several launches, and has no workspace.
    pub fn fits_a_list(&self) -> bool {
        self.scratch.is_empty() && self.buffers.len() + self.ints as usize + (self.reals as usize) < 64
    }

    pub fn dtype_of(&self, memory: Memory) -> DType {
        match memory {
            Memory::Buffer(position) => self.buffers[position as usize],
            Memory::Scratch(position) => self.scratch[position as usize].0,
        }
    }

    pub fn points(&self, ints: &[i64]) -> i64 {
        self.grid.iter().map(|(_, extent)| extent.eval(ints).max(0)).product()
    }

    /// Scratch arrays lie in order, each padded to a multiple of 64 bytes.
    pub fn scratch_bytes(&self, ints: &[i64]) -> usize {
        let bytes = |(dtype, length): &(DType, Size)| dtype.bytes() * length.eval(ints).max(0) as usize;
        self.scratch.iter().map(|array| bytes(array).next_multiple_of(64)).sum()
    }
}

/// What machine code is built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Target {
    /// Any x86-64.
    Sse2,
    /// With FMA, F16C and BMI2.
    Avx2,
    /// F, BW, DQ and VL.
    Avx512,
    Neon,
    Cuda(Gpu),
}

/// What a cubin is built for.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Gpu {
    /// As the 90 of `sm_90`.
    pub architecture: u16,
    /// CUDA's major version. An older driver cannot load the code.
    pub toolkit: u8,
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "sm_{}/cu{}", self.architecture, self.toolkit)
    }
}
