//! What is known about a graph's symbols.

use rustc_hash::FxHashSet;
use stoker_ir::graph::{Binds, Graph, Op};
use stoker_ir::size::Atom;
use stoker_ir::{Bindings, Real, RealSym, Size, Sym};

use crate::Backend;

/// Stands in for a symbol that had no value during the trace.
const UNKNOWN_HINT: i64 = 64;

#[derive(Default)]
pub struct Facts {
    hints: Vec<i64>,
    /// Expressions that are the size of some tensor, and so never negative.
    sizes: FxHashSet<Size>,
    late_ints: FxHashSet<Sym>,
    late_reals: FxHashSet<RealSym>,
    pub backend: Backend,
}

impl Facts {
    pub fn of(graph: &Graph, hints: &Bindings) -> Facts {
        let mut facts = Facts { hints: hints.ints.clone(), ..Facts::default() };
        let symbolic = graph.types.iter().flat_map(|ty| &ty.sizes).filter(|size| size.as_const().is_none());
        facts.sizes.extend(symbolic.cloned());
        for node in &graph.nodes {
            let Op::Aten(aten) = &node.op else { continue };
            for binds in &aten.binds {
                match binds {
                    Binds::Int(sym) | Binds::Dim { sym, .. } => facts.late_ints.insert(*sym),
                    Binds::Real(sym) => facts.late_reals.insert(*sym),
                };
            }
        }
        facts
    }

    /// For this back end, and not for the CPU.
    pub fn on(self, backend: Backend) -> Facts {
        Facts { backend, ..self }
    }

    /// A likely value. It may steer a choice between correct programs, and nothing else.
    pub fn hint(&self, size: &Size) -> i64 {
        let mut value = |sym: Sym| match self.hints.get(sym.index()) {
            Some(hint) if !self.late_ints.contains(&sym) => Size::Const(*hint),
            _ => Size::Const(UNKNOWN_HINT),
        };
        size.substitute(&mut value).as_const().unwrap_or(UNKNOWN_HINT)
    }

    pub fn hint_product(&self, sizes: &[Size]) -> i64 {
        sizes.iter().fold(1, |product: i64, size| product.saturating_mul(self.hint(size)))
    }

    /// Whether this gets its value only while the graph runs.
    pub fn is_late(&self, size: &Size) -> bool {
        let mut late = false;
        if !self.late_ints.is_empty() {
            size.visit_symbols(&mut |sym| late |= self.late_ints.contains(&sym));
        }
        late
    }

    pub fn is_late_real(&self, real: &Real) -> bool {
        match real {
            Real::Const(_) => false,
            Real::Sym(sym) => self.late_reals.contains(sym),
            Real::FromInt(size) => self.is_late(size),
            Real::Unary(_, operand) => self.is_late_real(operand),
            Real::Binary(_, left, right) => self.is_late_real(left) || self.is_late_real(right),
        }
    }

    /// Whether the form proves that this is zero or more.
    pub fn never_negative(&self, size: &Size) -> bool {
        match size {
            Size::Const(value) => *value >= 0,
            Size::Sum(terms) => {
                self.sizes.contains(size)
                    || terms.iter().all(|term| {
                        term.coefficient > 0 && term.factors.iter().all(|factor| self.atom_never_negative(factor))
                    })
            }
        }
    }

    fn atom_never_negative(&self, atom: &Atom) -> bool {
        match atom {
            Atom::Sym(sym) => self.sizes.contains(&Size::from(*sym)),
            Atom::FloorDiv(a, b) | Atom::Min(a, b) => self.never_negative(a) && self.never_negative(b),
            Atom::Mod(_, divisor) => self.never_negative(divisor),
            Atom::Max(a, b) => self.never_negative(a) || self.never_negative(b),
        }
    }
}
