//! Reads the text form of [`super::print`], so that tests can write kernels as text.

use std::fmt;
use std::str::FromStr;

use super::{Binary, Expr, Kernel, Loop, Memory, Reduce, Reg, Stmt, Unary};
use crate::size::Atom;
use crate::{Compare, DType, Size, Sym};

const COMPARISONS: [Compare; 6] = [Compare::Eq, Compare::Ne, Compare::Lt, Compare::Le, Compare::Gt, Compare::Ge];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseError {
    pub line: usize,
    pub expected: &'static str,
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: expected {}", self.line, self.expected)
    }
}

impl std::error::Error for ParseError {}

type Parsed<T> = Result<T, ParseError>;

struct Parser<'a> {
    /// Each with its line, the next one last.
    tokens: Vec<(usize, &'a str)>,
    /// The line of the last token taken.
    line: usize,
    kernel: Kernel,
}

/// Words are parted by spaces, and each mark of punctuation is a word.
fn words(line: &str) -> impl Iterator<Item = &str> {
    const MARKS: [char; 9] = ['(', ')', '[', ']', '{', '}', ',', ':', '*'];
    let pieces = line.split_whitespace().flat_map(|word| word.split_inclusive(MARKS));
    let split = pieces.flat_map(|piece| <[&str; 2]>::from(piece.split_at(piece.trim_end_matches(MARKS).len())));
    split.filter(|word| !word.is_empty())
}

impl<'a> Parser<'a> {
    /// Takes the next word if `read` understands it.
    fn accept<T>(&mut self, read: impl FnOnce(&'a str) -> Option<T>) -> Option<T> {
        let &(line, word) = self.tokens.last()?;
        let value = read(word)?;
        self.line = line;
        self.tokens.pop();
        Some(value)
    }

    fn take<T>(&mut self, expected: &'static str, read: impl FnOnce(&'a str) -> Option<T>) -> Parsed<T> {
        self.accept(read).ok_or_else(|| ParseError { line: self.tokens.last().map_or(self.line, |t| t.0), expected })
    }

    fn eat(&mut self, wanted: &str) -> bool {
        self.accept(|word| (word == wanted).then_some(())).is_some()
    }

    fn expect(&mut self, wanted: &'static str) -> Parsed<()> {
        self.take(wanted, |word| (word == wanted).then_some(()))
    }

    fn after<T>(&mut self, mark: &'static str, read: fn(&mut Self) -> Parsed<T>) -> Parsed<T> {
        self.expect(mark)?;
        read(self)
    }

    fn number<T: FromStr>(&mut self) -> Parsed<T> {
        self.take("a number", |word| word.parse().ok())
    }

    fn dtype(&mut self) -> Parsed<DType> {
        self.take("a type", |word| DType::ALL.iter().copied().find(|dtype| dtype.name() == word))
    }

    fn reg(&mut self) -> Parsed<Reg> {
        self.take("a register", |word| numbered(word, 'x')).map(Reg)
    }

    fn symbol(&mut self) -> Parsed<Sym> {
        let number = self.take("a symbol", |word| numbered(word, 's'))?;
        self.kernel.symbols = self.kernel.symbols.max(number + 1);
        Ok(Sym(number))
    }

    fn declaration(&mut self) -> Parsed<Reg> {
        let (reg, dtype) = (self.reg()?, self.after(":", Self::dtype)?);
        let regs = &mut self.kernel.regs;
        regs.resize(regs.len().max(reg.index() + 1), DType::Bool);
        regs[reg.index()] = dtype;
        self.expect("=")?;
        Ok(reg)
    }

    fn factor(&mut self) -> Parsed<Size> {
        if let Ok(value) = self.number() {
            return Ok(Size::Const(value));
        }
        let atom = self.accept(|word| match word {
            "div" => Some(Atom::FloorDiv as fn(Size, Size) -> Atom),
            "mod" => Some(Atom::Mod),
            "min" => Some(Atom::Min),
            "max" => Some(Atom::Max),
            _ => None,
        });
        let Some(atom) = atom else { return self.symbol().map(Size::from) };
        let atom = atom(self.after("(", Self::size)?, self.after(",", Self::size)?);
        self.expect(")")?;
        Ok(atom.into())
    }

    fn size(&mut self) -> Parsed<Size> {
        let mut term = self.factor()?;
        while self.eat("*") {
            term = term * self.factor()?;
        }
        Ok(if self.eat("+") { term + self.size()? } else { term })
    }

    fn subscript(&mut self) -> Parsed<Size> {
        let index = self.after("[", Self::size)?;
        self.expect("]")?;
        Ok(index)
    }

    fn memory(&mut self) -> Parsed<Memory> {
        self.take("a memory", |word| {
            numbered(word, 'b').map(Memory::Buffer).or(numbered(word, 't').map(Memory::Scratch))
        })
    }

    fn mask(&mut self) -> Parsed<Option<Reg>> {
        self.eat("if").then(|| self.reg()).transpose()
    }

    fn expr(&mut self) -> Parsed<Expr> {
        if let Some(op) = self.accept(|word| Unary::ALL.iter().find(|op| op.name() == word)) {
            return Ok(Expr::Unary(*op, self.reg()?));
        }
        if let Some(op) = self.accept(|word| Binary::ALL.iter().find(|op| op.name() == word)) {
            return Ok(Expr::Binary(*op, self.reg()?, self.after(",", Self::reg)?));
        }
        Ok(match self.take("an expression", Some)? {
            "int" => Expr::Int(self.number()?),
            "float" => Expr::Float(self.number::<f64>()?.into()),
            "param" => Expr::Param(self.number()?),
            "index" => Expr::Index(self.size()?),
            "load" => Expr::Load { memory: self.memory()?, index: self.subscript()?, mask: self.mask()? },
            "cast" => Expr::Cast(self.reg()?),
            "compare" => {
                let left = self.reg()?;
                let op = self.take("a comparison", |word| COMPARISONS.into_iter().find(|op| op.symbol() == word))?;
                Expr::Compare(op, left, self.reg()?)
            }
            "select" => {
                let (cond, then, otherwise) = (self.reg()?, self.after(",", Self::reg)?, self.after(",", Self::reg)?);
                Expr::Select { cond, then, otherwise }
            }
            _ => return Err(ParseError { line: self.line, expected: "an expression" }),
        })
    }

    fn rest_of_loop(&mut self, vector: bool) -> Parsed<Stmt> {
        let (var, extent) = (self.symbol()?, self.after("<", Self::size)?);
        let (mut reductions, mut body) = (Vec::new(), Vec::new());
        while self.eat(",") {
            let reg = self.declaration()?;
            reductions.push((reg, *self.take("a reduction", |word| Reduce::ALL.iter().find(|op| op.name() == word))?));
        }
        self.expect("{")?;
        while !self.eat("}") {
            body.push(self.stmt()?);
        }
        Ok(Stmt::Loop(Loop { var, extent, vector, reductions, body }))
    }

    fn stmt(&mut self) -> Parsed<Stmt> {
        if self.eat("bind") {
            let (var, bound) = (self.symbol()?, self.after("<", Self::size)?);
            Ok(Stmt::Index { var, bound, value: self.after("=", Self::reg)?, mask: self.mask()? })
        } else if self.eat("check") {
            Ok(Stmt::Check(self.reg()?))
        } else if self.eat("store") {
            let (memory, index, add) = (self.memory()?, self.subscript()?, self.eat("+="));
            Ok(Stmt::Store { memory, index, add, value: if add { self.reg()? } else { self.after("=", Self::reg)? } })
        } else if self.eat("accumulate") {
            Ok(Stmt::Accumulate { target: self.reg()?, value: self.after(",", Self::reg)? })
        } else if self.eat("for") {
            self.rest_of_loop(false)
        } else if self.eat("vector") {
            self.rest_of_loop(true)
        } else {
            Ok(Stmt::Let(self.declaration()?, self.expr()?))
        }
    }

    fn kernel(mut self) -> Parsed<Kernel> {
        ["kernel", "buffers", "("].into_iter().try_for_each(|word| self.expect(word))?;
        while !self.eat(")") {
            let dtype = self.dtype()?;
            self.kernel.buffers.push(dtype);
            self.eat(",");
        }
        self.kernel.ints = self.after("ints", Self::number)?;
        self.kernel.reals = self.after("reals", Self::number)?;
        (self.kernel.symbols, self.kernel.is_listed) = (self.kernel.ints, self.eat("listed"));
        while self.eat("scratch") {
            let array = (self.dtype()?, self.subscript()?);
            self.kernel.scratch.push(array);
        }
        while self.eat("grid") {
            let axis = (self.symbol()?, self.after("<", Self::size)?);
            self.kernel.grid.push(axis);
        }
        while !self.tokens.is_empty() {
            let stmt = self.stmt()?;
            self.kernel.body.push(stmt);
        }
        Ok(self.kernel)
    }
}

fn numbered(word: &str, prefix: char) -> Option<u32> {
    word.strip_prefix(prefix)?.parse::<u16>().ok().map(u32::from)
}

impl FromStr for Kernel {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Kernel> {
        let lines = text.lines().zip(1..);
        let mut tokens: Vec<_> = lines.flat_map(|(line, number)| words(line).map(move |word| (number, word))).collect();
        tokens.reverse();
        Parser { tokens, line: 1, kernel: Kernel::default() }.kernel()
    }
}
