//! Indices as CUDA C. They take 32 bits where their form proves that they fit, and otherwise 64.

use stoker_ir::loops::{Kernel, Stmt, visit_stmts};
use stoker_ir::size::{Atom, Term};
use stoker_ir::{Size, Sym};

/// Stands for any larger magnitude.
const UNBOUNDED: i128 = 1 << 63;
/// Leaves room for a loop's last step past its end.
const NARROW: i128 = (1 << 31) - (1 << 16);
pub const LARGEST_NARROW: i64 = NARROW as i64 - 1;

/// The least and the greatest value.
#[derive(Clone, Copy)]
struct Range(i128, i128);

impl Range {
    fn new(least: i128, greatest: i128) -> Range {
        Range(least.clamp(-UNBOUNDED, UNBOUNDED), greatest.clamp(-UNBOUNDED, UNBOUNDED))
    }

    fn magnitude(self) -> i128 {
        self.0.abs().max(self.1.abs())
    }

    fn times(self, other: Range) -> Range {
        let corners = [self.0 * other.0, self.0 * other.1, self.1 * other.0, self.1 * other.1];
        Range::new(corners.into_iter().fold(UNBOUNDED, i128::min), corners.into_iter().fold(-UNBOUNDED, i128::max))
    }
}

pub fn literal(value: i64) -> String {
    match value {
        i64::MIN => format!("(-{}LL - 1)", i64::MAX),
        _ if i128::from(value).abs() >= NARROW => format!("({value}LL)"),
        _ if value < 0 => format!("({value})"),
        _ => value.to_string(),
    }
}

pub struct Indices {
    /// By symbol.
    ranges: Vec<Range>,
    /// Sizes, each with the most that the launch lets it be.
    limits: Vec<(Size, i64)>,
}

impl Indices {
    /// For any parameters.
    pub fn of(kernel: &Kernel) -> Indices {
        Indices::given(kernel, Range(-UNBOUNDED, UNBOUNDED), Vec::new())
    }

    /// For positive parameters of 32 bits.
    pub fn narrow(kernel: &Kernel, limits: Vec<(Size, i64)>) -> Indices {
        Indices::given(kernel, Range(1, LARGEST_NARROW.into()), limits)
    }

    fn given(kernel: &Kernel, parameters: Range, limits: Vec<(Size, i64)>) -> Indices {
        let mut declared: Vec<(Sym, &Size)> = kernel.grid.iter().map(|(var, extent)| (*var, extent)).collect();
        visit_stmts(&kernel.body, &mut |stmt| match stmt {
            Stmt::Loop(inner) => declared.push((inner.var, &inner.extent)),
            Stmt::Index { var, bound, .. } => declared.push((*var, bound)),
            _ => {}
        });
        // Loops share variables, and the extent of one may mention another, so the ranges grow until they settle.
        let parameter = |number| if number < kernel.ints { parameters } else { Range(0, 0) };
        let mut indices = Indices { ranges: (0..kernel.symbols).map(parameter).collect(), limits };
        for round in 0.. {
            let mut grown = false;
            for (var, extent) in &declared {
                let last = indices.range(extent).1 - 1;
                let known = &mut indices.ranges[var.index()].1;
                if last > *known {
                    (*known, grown) = (if round < 4 { last } else { UNBOUNDED }, true);
                }
            }
            if !grown {
                break;
            }
        }
        indices
    }

    fn range(&self, size: &Size) -> Range {
        let term = |term: &Term| {
            let coefficient = Range(term.coefficient.into(), term.coefficient.into());
            term.factors.iter().fold(coefficient, |product, atom| product.times(self.atom_range(atom)))
        };
        // An unbounded end stays so, whatever is added to it.
        let plus = |a: i128, b: i128, end: i128| if a == end || b == end { end } else { a + b };
        let sum = |a: Range, b: Range| Range::new(plus(a.0, b.0, -UNBOUNDED), plus(a.1, b.1, UNBOUNDED));
        let Range(least, greatest) = size.terms().iter().map(term).fold(Range(0, 0), sum);
        let limit =
            self.limits.iter().find(|(limited, _)| limited == size).map_or(UNBOUNDED, |(_, most)| (*most).into());
        Range(least.min(limit), greatest.min(limit))
    }

    fn atom_range(&self, atom: &Atom) -> Range {
        let (a, b) = match atom {
            Atom::Sym(symbol) => return self.ranges[symbol.index()],
            Atom::FloorDiv(a, b) | Atom::Mod(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => {
                (self.range(a), self.range(b))
            }
        };
        match atom {
            Atom::FloorDiv(..) if b.0 > 0 && a.0 >= 0 && a.1 < UNBOUNDED - 1 => Range(0, a.1 / b.0),
            Atom::FloorDiv(..) if b.0 >= 0 => Range(a.0.min(0), a.1.max(0)),
            Atom::FloorDiv(..) => Range(-a.magnitude(), a.magnitude()),
            Atom::Mod(..) => Range(b.0.min(0), (b.1 - 1).max(0)),
            Atom::Min(..) => Range(a.0.min(b.0), a.1.min(b.1)),
            Atom::Max(..) | Atom::Sym(_) => Range(a.0.max(b.0), a.1.max(b.1)),
        }
    }

    /// A number that the size never exceeds, unless it may need 64 bits.
    pub fn upper_bound(&self, size: &Size) -> Option<i64> {
        Some(self.range(size).1).filter(|greatest| *greatest < NARROW).map(|greatest| greatest as i64)
    }

    /// Whether it fits in 32 bits all the way, in whatever order it is worked out.
    fn is_narrow(&self, size: &Size) -> bool {
        let magnitude = |term: &Term| {
            let factors = term.factors.iter().map(|atom| self.atom_range(atom).magnitude().max(1));
            factors.fold(i128::from(term.coefficient).abs(), |product, factor| (product * factor).min(UNBOUNDED))
        };
        size.terms().iter().map(magnitude).sum::<i128>() < NARROW
    }

    pub fn c_type(&self, size: &Size) -> &'static str {
        if self.is_narrow(size) { "i32" } else { "i64" }
    }

    pub fn code(&self, size: &Size) -> String {
        let terms = match (size, size.as_sym()) {
            (Size::Const(value), _) => return literal(*value),
            (_, Some(symbol)) => return symbol.to_string(),
            (Size::Sum(terms), None) => terms,
        };
        let widening = if self.is_narrow(size) { "" } else { "(i64)" };
        let term = |term: &Term| {
            let coefficient = (term.coefficient != 1 || term.factors.is_empty()).then(|| literal(term.coefficient));
            let factors: Vec<_> = coefficient.into_iter().chain(term.factors.iter().map(|f| self.atom(f))).collect();
            format!("{widening}{}", factors.join(" * "))
        };
        format!("({})", terms.iter().map(term).collect::<Vec<_>>().join(" + "))
    }

    fn atom(&self, atom: &Atom) -> String {
        let (a, b) = match atom {
            Atom::Sym(symbol) => return symbol.to_string(),
            Atom::FloorDiv(a, b) | Atom::Mod(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => (a, b),
        };
        let bits = if self.is_narrow(a) && self.is_narrow(b) { 32 } else { 64 };
        let positive = self.range(a).0 >= 0 && self.range(b).0 > 0;
        let (a, b) = (self.code(a), self.code(b));
        let value = match atom {
            Atom::FloorDiv(..) if positive => format!("((u{bits}){a} / (u{bits}){b})"),
            Atom::Mod(..) if positive => format!("((u{bits}){a} % (u{bits}){b})"),
            Atom::FloorDiv(..) => format!("floor_div({a}, {b})"),
            Atom::Mod(..) => format!("modulo({a}, {b})"),
            Atom::Min(..) => format!("op_min<i{bits}>({a}, {b})"),
            Atom::Max(..) | Atom::Sym(_) => format!("op_max<i{bits}>({a}, {b})"),
        };
        format!("({}){value}", self.c_type(&atom.clone().into()))
    }
}
