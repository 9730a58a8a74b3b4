//! Floats that change from call to call, given to functions of torch that take only plain ones.
//!
//! The function gets the float's hint. If that reaches an operator under the same name, the symbol is put back there.
//! If it reaches none, then torch has computed with it, and the plan is bound to that value after all.

use stoker_ir::graph::Arg;
use stoker_ir::scalar::RealBinary;
use stoker_ir::{Operator, Real};

use crate::Failure;
use crate::arguments::Operand;
use crate::history::origins::{Maker, Origin};
use crate::numbers::Number;
use crate::schema::Schema;
use crate::session::Session;

pub struct Changing {
    parameter: String,
    real: Real,
    has_arrived: bool,
}

impl Changing {
    pub fn new(parameter: &str, real: Real) -> Changing {
        Changing { parameter: parameter.to_owned(), real, has_arrived: false }
    }
}

pub fn restore(changing: &mut [Changing], operator: &Schema, args: &mut [Arg<Operand>]) {
    for float in changing {
        let position = operator.parameters.iter().position(|parameter| parameter.name == float.parameter);
        if let Some(arg @ Arg::Real(_)) = position.map(|position| &mut args[position]) {
            (*arg, float.has_arrived) = (Arg::Real(float.real.clone()), true);
        }
    }
}

/// Ends a call.
pub fn settle(session: &Session) -> Result<(), Failure> {
    let lost = std::mem::take(&mut session.tape().changing).into_iter().filter(|float| !float.has_arrived);
    lost.into_iter().try_for_each(|float| session.symbols.specialise(&Number::Real(float.real)).map(drop))
}

/// Autograd's node has kept the hints, and passes them on to the backward's operators.
pub fn in_backward_of(origin: &Origin) -> Vec<Changing> {
    let Maker::Operator(operator) = origin.maker else { return Vec::new() };
    let changing = operator.parameters.iter().zip(&origin.args).filter_map(|(parameter, arg)| match arg {
        Arg::Real(real) if parameter.ty.contains("float") && !matches!(real, Real::Const(_)) => Some((parameter, real)),
        _ => None,
    });
    let binary = |op, right: Real| Real::Binary(op, Box::new(1.0.into()), Box::new(right));
    let passed_on = changing.filter_map(|(parameter, real)| match (operator.id, parameter.name.as_str()) {
        (_, "momentum") => None,
        (Operator::Dropout, "p") => {
            Some(Changing::new("scale", binary(RealBinary::Div, binary(RealBinary::Sub, real.clone()))))
        }
        (_, name) => Some(Changing::new(name, real.clone())),
    });
    passed_on.collect()
}
