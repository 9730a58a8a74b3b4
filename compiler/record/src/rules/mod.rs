//! The sizes and strides of operators' results, as eager makes them.
//!
//! A rule gives `None` for arguments that are wrong or unusual, and the real operator then has the last word. So a
//! rule must never accept what eager rejects, but it need not accept all that eager does.

mod call;
mod elementwise;
mod factories;
mod indexing;
mod layers;
mod products;
mod reductions;
mod shaping;
mod spatial;
mod views;

use stoker_ir::Operator;
use stoker_ir::graph::{Arg, View};
use stoker_ir::operators::parameters::{OTHER, ROUNDING_MODE};
use stoker_ir::operators::{Shape, Trait};
use stoker_ir::{Size, TensorType};

use crate::arguments::{Operand, category};
pub use call::{Call, wrap_dim};
pub use factories::changing_fill_fits;

/// `None` stands for an undefined tensor.
pub type Types = Vec<Option<TensorType>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Dtypes {
    /// The rule gives them, and checks the arguments'.
    Ruled,
    /// The real operator gives them, on tiny tensors. No argument may be a size.
    Sampled,
}

#[derive(Clone, Copy)]
pub struct Rule {
    pub types: fn(&Call<'_>) -> Option<Types>,
    pub dtypes: Dtypes,
}

/// The table of operators names each one's rule.
type Table = &'static [(Shape, Dtypes, fn(&Call<'_>) -> Option<Types>)];

pub struct Viewed {
    pub view: View,
    pub ty: TensorType,
    /// From the storage's first element.
    pub offset: Size,
}

/// Takes the call and its first argument.
pub type ViewRule = fn(&Call<'_>, &Operand) -> Option<Vec<Viewed>>;

const TABLES: [Table; 8] = [
    elementwise::RULES,
    factories::RULES,
    indexing::RULES,
    layers::RULES,
    products::RULES,
    reductions::RULES,
    shaping::RULES,
    spatial::RULES,
];

/// `is_elementwise` is for operators that the table lacks.
pub fn find(id: Operator, is_elementwise: bool) -> Option<Rule> {
    let shape = if id.shape() == Shape::Tried && is_elementwise { Shape::Pointwise } else { id.shape() };
    TABLES.iter().copied().flatten().find(|rule| rule.0 == shape).map(|&(_, dtypes, types)| Rule { types, dtypes })
}

pub fn find_view(shape: Shape) -> Option<ViewRule> {
    views::RULES.iter().find(|rule| rule.0 == shape).map(|(_, rule)| *rule)
}

/// Whether an operator that has a rule may raise for the values in its tensors.
pub fn checks_values(call: &Call<'_>) -> bool {
    let (id, rounds) = (call.operator.id, call.operator.position(ROUNDING_MODE).is_none() || call.has(ROUNDING_MODE));
    match call.arg(OTHER) {
        _ if !id.has(Trait::Divides) => id.has(Trait::Checks),
        Arg::Real(_) => false,
        Arg::Int(Size::Const(divisor)) => rounds && *divisor == 0,
        _ => rounds && call.tensors().iter().all(|ty| category(ty.dtype) < 2),
    }
}

fn one(ty: TensorType) -> Option<Types> {
    Some(vec![Some(ty)])
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

#[cfg(test)]
#[test]
fn each_shape_in_the_table_has_its_rule() {
    for id in Operator::declared().filter(|id| id.shape() != Shape::Tried) {
        assert!(find(id, false).is_some() != find_view(id.shape()).is_some(), "{id}");
    }
}
