//! A script as text, one action to a line.

use std::fmt::{self, Display};

use super::{Action, Ending, Make, Script, Var};

fn listed(vars: &[Var]) -> String {
    vars.iter().map(Var::to_string).collect::<Vec<_>>().join(", ")
}

impl Display for Make {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Make::Found(path) => write!(f, "found at {path}"),
            Make::Literal(literal) => write!(f, "{literal:?}"),
            Make::Int(size) => write!(f, "{size}"),
            Make::Real(real) => write!(f, "{real:?}"),
            Make::Bool(cond) => write!(f, "{cond}"),
            Make::Global { module, name } => write!(f, "{module}.{name}"),
            Make::Tuple(items) => write!(f, "({})", listed(items)),
            Make::List(items) => write!(f, "[{}]", listed(items)),
            Make::Dict(items) => {
                f.debug_map().entries(items.iter().map(|(key, value)| (key.to_string(), value.to_string()))).finish()
            }
            Make::Attr(owner, name) => write!(f, "{owner}.{name}"),
            Make::Item(owner, position) => write!(f, "{owner}[{position}]"),
            Make::Call { callee, args, keywords } | Make::CallFrom { callee, args, keywords, .. } => {
                write!(f, "{callee}({})", listed(args))?;
                if keywords.is_empty() { Ok(()) } else { write!(f, " with keywords {}", keywords.join(", ")) }
            }
        }
    }
}

impl Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for action in &self.actions {
            match action {
                Action::Let(var, make) => writeln!(f, "{var} = {make}"),
                Action::Graph { graph, inputs, outputs, .. } => {
                    writeln!(f, "({}) = graph {graph}({})", listed(outputs), listed(inputs))
                }
                Action::Commit => writeln!(f, "commit"),
                Action::Require(var) => writeln!(f, "require {var}"),
                Action::Recheck(var) => writeln!(f, "recheck {var}"),
                Action::Hold(lock) => writeln!(f, "hold {lock}"),
                Action::Label(label) => writeln!(f, "{label}:"),
                Action::Jump { to, unless: None } => writeln!(f, "jump to {to}"),
                Action::Jump { to, unless: Some(var) } => writeln!(f, "jump to {to} unless {var}"),
            }?;
        }
        match &self.ending {
            Ending::Return(var) => write!(f, "return {var}"),
            Ending::Resume { frames, .. } => write!(f, "resume {} frames", frames.len()),
            Ending::Eager => write!(f, "run eagerly"),
        }
    }
}
