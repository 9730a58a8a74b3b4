//! The text form of a kernel, which [`super::parse`] reads back.
//!
//! ```text
//! kernel buffers(float32, float32) ints 1 reals 0
//! grid s1 < s0
//! vector s2 < 768, x0: float32 = sum {
//!   x1: float32 = load b0[768*s1 + s2]
//!   accumulate x0, x1
//! }
//! store b1[s1] = x0
//! ```

use std::fmt::{self, Display, Formatter};

use super::{Binary, Expr, Kernel, Memory, Reduce, Reg, Stmt, Unary};

macro_rules! names {
    ($operation:ident: $($variant:ident $name:literal),*) => {
        impl $operation {
            pub const ALL: &[$operation] = &[$($operation::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    $($operation::$variant => $name,)*
                }
            }
        }
    };
}

names!(Unary: Neg "neg", Abs "abs", Not "not", Sqrt "sqrt", Rsqrt "rsqrt", Exp "exp", Expm1 "expm1", Log "log",
    Log1p "log1p", Tanh "tanh", Erf "erf", Sin "sin", Cos "cos", Floor "floor", Ceil "ceil", Trunc "trunc",
    Round "round", IsNan "isnan");
names!(Binary: Add "add", Sub "sub", Mul "mul", Div "div", Rem "rem", Pow "pow", Min "min", Max "max", And "and",
    Or "or", Xor "xor", Philox "philox");
names!(Reduce: Sum "sum", Product "product", Min "min", Max "max");

impl Display for Memory {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Memory::Buffer(position) => write!(f, "b{position}"),
            Memory::Scratch(position) => write!(f, "t{position}"),
        }
    }
}

fn condition(mask: Option<Reg>) -> String {
    mask.map(|mask| format!(" if {mask}")).unwrap_or_default()
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Expr::Int(value) => write!(f, "int {value}"),
            Expr::Float(value) => write!(f, "float {value:?}"),
            Expr::Param(position) => write!(f, "param {position}"),
            Expr::Index(index) => write!(f, "index {index}"),
            Expr::Load { memory, index, mask } => write!(f, "load {memory}[{index}]{}", condition(*mask)),
            Expr::Cast(a) => write!(f, "cast {a}"),
            Expr::Unary(op, a) => write!(f, "{} {a}", op.name()),
            Expr::Binary(op, a, b) => write!(f, "{} {a}, {b}", op.name()),
            Expr::Compare(op, a, b) => write!(f, "compare {a} {} {b}", op.symbol()),
            Expr::Select { cond, then, otherwise } => write!(f, "select {cond}, {then}, {otherwise}"),
        }
    }
}

impl Kernel {
    /// Also prints a register that has no type, since the verifier's complaints show the kernel.
    fn declaration(&self, reg: Reg) -> String {
        format!("{reg}: {}", self.regs.get(reg.index()).map_or("?", |dtype| dtype.name()))
    }

    /// The statement's first line.
    pub(super) fn line(&self, stmt: &Stmt) -> String {
        match stmt {
            Stmt::Let(reg, expr) => format!("{} = {expr}", self.declaration(*reg)),
            Stmt::Index { var, value, bound, mask } => format!("bind {var} < {bound} = {value}{}", condition(*mask)),
            Stmt::Check(reg) => format!("check {reg}"),
            Stmt::Store { memory, index, value, add } => {
                format!("store {memory}[{index}] {} {value}", if *add { "+=" } else { "=" })
            }
            Stmt::Accumulate { target, value } => format!("accumulate {target}, {value}"),
            Stmt::Loop(inner) => {
                let keyword = if inner.vector { "vector" } else { "for" };
                let reduction = |(reg, op): &(Reg, Reduce)| format!(", {} = {}", self.declaration(*reg), op.name());
                let reductions: String = inner.reductions.iter().map(reduction).collect();
                format!("{keyword} {} < {}{reductions} {{", inner.var, inner.extent)
            }
        }
    }

    fn print_block(&self, f: &mut Formatter<'_>, body: &[Stmt], indent: usize) -> fmt::Result {
        for stmt in body {
            writeln!(f, "{:indent$}{}", "", self.line(stmt))?;
            if let Stmt::Loop(inner) = stmt {
                self.print_block(f, &inner.body, indent + 2)?;
                writeln!(f, "{:indent$}}}", "")?;
            }
        }
        Ok(())
    }
}

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let buffers: Vec<&str> = self.buffers.iter().map(|dtype| dtype.name()).collect();
        let listed = if self.is_listed { " listed" } else { "" };
        writeln!(f, "kernel buffers({}) ints {} reals {}{listed}", buffers.join(", "), self.ints, self.reals)?;
        for (dtype, length) in &self.scratch {
            writeln!(f, "scratch {}[{length}]", dtype.name())?;
        }
        for (var, extent) in &self.grid {
            writeln!(f, "grid {var} < {extent}")?;
        }
        self.print_block(f, &self.body, 0)
    }
}
