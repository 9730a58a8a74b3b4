//! Checks what the back ends take for granted:
//!
//! - Registers, symbols, parameters and memories exist, and are in scope where they are used.
//! - A register is assigned once. A reduction is fed only inside its loop, and read only after it.
//! - Types agree, and each operation suits its type.
//! - Vector loops do not nest, and no extent differs between lanes.
//! - Grid extents and scratch lengths depend on parameters alone.
//!
//! Whether indices stay inside their buffers is not known here.

use std::collections::BTreeSet;
use std::fmt;

use super::{Binary, Expr, Kernel, Loop, Memory, Reg, Stmt, Unary, Varying};
use crate::{DType, Size, Sym};

/// Of each kind. The back ends write a line for each, used or not.
const MOST_PARAMETERS: u32 = 1 << 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidKernel(String);

impl fmt::Display for InvalidKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid kernel: {}", self.0)
    }
}

impl std::error::Error for InvalidKernel {}

type Checked<T = ()> = Result<T, String>;

fn require(holds: bool, complaint: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(complaint()) }
}

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

#[derive(Clone, Default)]
struct Scope {
    regs: BTreeSet<Reg>,
    symbols: BTreeSet<Sym>,
    open_reductions: BTreeSet<Reg>,
    lanes: Option<Varying>,
}

struct Verifier<'a> {
    kernel: &'a Kernel,
    scope: Scope,
    assigned: BTreeSet<Reg>,
}

impl Kernel {
    pub fn verify(&self) -> Result<(), InvalidKernel> {
        let mut verifier = Verifier { kernel: self, scope: Scope::default(), assigned: BTreeSet::new() };
        verifier.header().and_then(|()| verifier.block(&self.body)).map_err(InvalidKernel)
    }
}

impl Verifier<'_> {
    fn header(&mut self) -> Checked {
        let kernel = self.kernel;
        for dtype in kernel.buffers.iter().chain(&kernel.regs).chain(kernel.scratch.iter().map(|(dtype, _)| dtype)) {
            require(dtype.fits_kernels(), || format!("kernels cannot hold {}", dtype.name()))?;
        }
        require(kernel.ints.max(kernel.reals) <= MOST_PARAMETERS, || {
            format!("it has over {MOST_PARAMETERS} parameters")
        })?;
        require(!kernel.is_listed || kernel.fits_a_list(), || "it does not fit a list".to_owned())?;
        (0..kernel.ints).try_for_each(|number| self.bind(Sym(number)))?;
        kernel.scratch.iter().try_for_each(|(_, length)| self.size(length))?;
        kernel.grid.iter().try_for_each(|(_, extent)| self.size(extent))?;
        kernel.grid.iter().try_for_each(|(var, _)| self.bind(*var))
    }

    fn bind(&mut self, symbol: Sym) -> Checked {
        require(symbol.0 < self.kernel.symbols, || format!("{symbol} is past the last symbol"))?;
        require(self.scope.symbols.insert(symbol), || format!("{symbol} is bound already"))
    }

    fn assign(&mut self, reg: Reg) -> Checked<DType> {
        require(self.assigned.insert(reg), || format!("{reg} is assigned twice"))?;
        self.kernel.regs.get(reg.index()).copied().ok_or_else(|| format!("{reg} has no type"))
    }

    fn size(&self, size: &Size) -> Checked {
        let stranger = size.symbols().into_iter().find(|symbol| !self.scope.symbols.contains(symbol));
        stranger.map_or(Ok(()), |symbol| Err(format!("{symbol} is not in scope")))
    }

    fn read(&self, reg: Reg) -> Checked<DType> {
        require(self.scope.regs.contains(&reg), || format!("{reg} is not in scope"))?;
        Ok(self.kernel.regs[reg.index()])
    }

    fn read_as(&self, reg: Reg, wanted: DType) -> Checked {
        let found = self.read(reg)?;
        require(found == wanted, || format!("{reg} is {}, not {}", found.name(), wanted.name()))
    }

    fn mask(&self, mask: Option<Reg>) -> Checked {
        mask.map_or(Ok(()), |mask| self.read_as(mask, DType::Bool))
    }

    fn element(&self, memory: Memory, index: &Size) -> Checked<DType> {
        let exists = match memory {
            Memory::Buffer(position) => (position as usize) < self.kernel.buffers.len(),
            Memory::Scratch(position) => (position as usize) < self.kernel.scratch.len(),
        };
        require(exists, || format!("{memory} does not exist"))?;
        self.size(index)?;
        Ok(self.kernel.dtype_of(memory))
    }

    fn expr(&self, expr: &Expr, dtype: DType) -> Checked {
        let computable = |dtype| !is_half(dtype);
        let real = |dtype: DType| matches!(dtype, DType::F32 | DType::F64);
        let suits = match expr {
            Expr::Int(_) => !dtype.is_float(),
            Expr::Float(_) => dtype.is_float(),
            Expr::Param(position) => {
                require(*position < self.kernel.reals, || format!("parameter {position} does not exist"))?;
                dtype.is_float()
            }
            Expr::Index(index) => self.size(index).map(|()| dtype == DType::I64)?,
            Expr::Load { memory, index, mask } => self.mask(*mask).and(self.element(*memory, index))? == dtype,
            Expr::Cast(a) => self.read(*a).map(|_| true)?,
            Expr::Unary(Unary::IsNan, a) => real(self.read(*a)?) && dtype == DType::Bool,
            Expr::Unary(op, a) => {
                self.read_as(*a, dtype)?;
                match op {
                    Unary::Neg | Unary::Abs => computable(dtype),
                    Unary::Not => !dtype.is_float(),
                    _ => real(dtype),
                }
            }
            Expr::Binary(op, a, b) => {
                self.read_as(*a, dtype).and(self.read_as(*b, dtype))?;
                match op {
                    Binary::Add | Binary::Sub | Binary::Mul | Binary::Min | Binary::Max => computable(dtype),
                    Binary::Div | Binary::Rem => computable(dtype) && dtype != DType::Bool,
                    Binary::Philox => dtype == DType::I64,
                    Binary::Pow => real(dtype),
                    Binary::And | Binary::Or | Binary::Xor => !dtype.is_float(),
                }
            }
            Expr::Compare(_, a, b) => {
                let operands = self.read(*a)?;
                self.read_as(*b, operands)?;
                computable(operands) && dtype == DType::Bool
            }
            Expr::Select { cond, then, otherwise } => {
                self.read_as(*cond, DType::Bool).and(self.read_as(*then, dtype))?;
                self.read_as(*otherwise, dtype).map(|()| true)?
            }
        };
        require(suits, || "the operation does not suit these types".to_owned())
    }

    fn enter(&mut self, inner: &Loop) -> Checked {
        self.size(&inner.extent)?;
        if let Some(lanes) = &self.scope.lanes {
            require(!inner.vector, || "vector loops nest".to_owned())?;
            require(!lanes.size(&inner.extent), || "the extent differs between lanes".to_owned())?;
        } else if inner.vector {
            self.scope.lanes = Some(Varying::of(inner));
        }
        for (reg, _) in &inner.reductions {
            require(!is_half(self.assign(*reg)?), || format!("{reg} reduces a half type"))?;
            self.scope.open_reductions.insert(*reg);
        }
        self.bind(inner.var)
    }

    /// Of a loop, this checks only the first line, and leaves its scope open.
    fn stmt(&mut self, stmt: &Stmt) -> Checked {
        match stmt {
            Stmt::Let(reg, expr) => {
                let dtype = self.assign(*reg)?;
                self.expr(expr, dtype)?;
                self.scope.regs.insert(*reg);
                Ok(())
            }
            Stmt::Index { var, value, bound, mask } => {
                self.read_as(*value, DType::I64).and(self.size(bound)).and(self.mask(*mask))?;
                self.bind(*var)
            }
            Stmt::Check(reg) => self.read_as(*reg, DType::Bool),
            Stmt::Store { memory, index, value, .. } => self.read_as(*value, self.element(*memory, index)?),
            Stmt::Accumulate { target, value } => {
                require(self.scope.open_reductions.contains(target), || format!("no enclosing loop reduces {target}"))?;
                self.read_as(*value, self.kernel.regs[target.index()])
            }
            Stmt::Loop(inner) => self.enter(inner),
        }
    }

    fn block(&mut self, body: &[Stmt]) -> Checked {
        for stmt in body {
            let outside = matches!(stmt, Stmt::Loop(_)).then(|| self.scope.clone());
            self.stmt(stmt).map_err(|complaint| format!("{complaint}, in `{}`", self.kernel.line(stmt)))?;
            if let (Stmt::Loop(inner), Some(outside)) = (stmt, outside) {
                self.block(&inner.body)?;
                self.scope = outside;
                self.scope.regs.extend(inner.reductions.iter().map(|(reg, _)| *reg));
            }
        }
        Ok(())
    }
}
