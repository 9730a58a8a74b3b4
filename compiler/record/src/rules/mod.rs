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

use stoker_ir::graph::{Arg, View};
use stoker_ir::{Size, TensorType};

use crate::arguments::{Operand, category, operands};
use crate::operator::Operator;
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

/// Rules, each for the operators whose names it lists. A name may have an overload.
type Table = &'static [(&'static str, Dtypes, fn(&Call<'_>) -> Option<Types>)];

pub struct Viewed {
    pub view: View,
    pub ty: TensorType,
    /// From the storage's first element.
    pub offset: Size,
}

/// Takes the call and its first argument.
pub type ViewRule = fn(&Call<'_>, &Operand) -> Option<Vec<Viewed>>;

pub fn find(name: &str, base: &str, is_pointwise: bool) -> Option<Rule> {
    let tables = [
        elementwise::RULES,
        factories::RULES,
        indexing::RULES,
        layers::RULES,
        products::RULES,
        reductions::RULES,
        shaping::RULES,
        spatial::RULES,
    ];
    let listed = |wanted: &str| tables.iter().copied().flatten().find(|(names, ..)| lists(names, wanted));
    match listed(name.trim_start_matches("aten.")).or_else(|| listed(base)) {
        Some(&(_, dtypes, types)) => Some(Rule { types, dtypes }),
        None => (is_pointwise && !base.ends_with('_') && base != "equal")
            .then_some(Rule { types: elementwise::pointwise, dtypes: Dtypes::Sampled }),
    }
}

pub fn find_view(base: &str) -> Option<ViewRule> {
    views::RULES.iter().find(|(names, _)| lists(names, base)).map(|(_, rule)| *rule)
}

fn lists(names: &str, wanted: &str) -> bool {
    names.split_whitespace().any(|name| name == wanted)
}

/// Whether an operator that has a rule may raise for the values in its tensors.
pub fn checks_values(operator: &Operator, args: &[Arg<Operand>]) -> bool {
    match operator.base.as_str() {
        "div" if args.get(2).is_none_or(|mode| *mode == Arg::None) => false,
        "div" | "floor_divide" | "remainder" | "fmod" => match &args[1] {
            Arg::Real(_) => false,
            Arg::Int(Size::Const(divisor)) => *divisor == 0,
            _ => operands(args).iter().all(|operand| category(operand.ty.dtype) < 2),
        },
        "embedding"
        | "gather"
        | "take"
        | "index"
        | "index_select"
        | "index_put"
        | "index_add"
        | "index_copy"
        | "index_fill"
        | "index_reduce"
        | "scatter"
        | "scatter_add"
        | "scatter_reduce"
        | "masked_scatter"
        | "nll_loss_forward"
        | "nll_loss2d_forward"
        | "binary_cross_entropy"
        | "bincount"
        | "repeat_interleave" => true,
        _ => false,
    }
}

fn one(ty: TensorType) -> Option<Types> {
    Some(vec![Some(ty)])
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
