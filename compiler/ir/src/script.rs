//! Scripts: the Python side of a plan. One runs the graphs, replays the side effects and
//! builds the values that the call hands on.

mod text;

use bincode::{Decode, Encode};

use crate::guard::{Literal, Path};
use crate::{Cond, Real, Size};

crate::index_type!(
    /// A Python object in a running script.
    Var, "o"
);

crate::index_type!(
    /// A place in a script.
    Label, "l"
);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Make {
    /// The object that the guards found there, before any effect.
    Found(Path),
    Literal(Literal),
    Int(Size),
    Real(Real),
    Bool(Cond),
    /// A dotted name in a module, which is imported if need be. Resolved once, when the plan is linked.
    Global {
        module: String,
        name: String,
    },
    Tuple(Vec<Var>),
    List(Vec<Var>),
    Dict(Vec<(Var, Var)>),
    Attr(Var, String),
    Item(Var, u32),
    /// The last arguments go by these keywords.
    Call {
        callee: Var,
        args: Vec<Var>,
        keywords: Vec<String>,
    },
    /// The same, from a frame that stands at this line of a Python function, for callees that name their caller.
    CallFrom {
        function: Var,
        line: u32,
        callee: Var,
        args: Vec<Var>,
        keywords: Vec<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Action {
    Let(Var, Make),
    /// Runs a graph of the plan, by position. `objects` are what its `Arg::Object`s refer to.
    Graph {
        graph: usize,
        inputs: Vec<Var>,
        objects: Vec<Var>,
        outputs: Vec<Var>,
    },
    /// Later actions cannot be undone, so a failure after this may not be retried eagerly.
    Commit,
    /// Leaves the call to eager unless this is true. It comes before any commit.
    Require(Var),
    /// The same, unless the plan has committed. It is false when another thread has written what the plan will write.
    Recheck(Var),
    /// Takes a lock until the script ends. If it is taken, the call is left to eager, or waits if the plan has committed.
    Hold(Var),
    Label(Label),
    /// For `torch.cond` and `torch.while_loop`. It is not taken if `unless` is true.
    Jump {
        to: Label,
        unless: Option<Var>,
    },
}

/// A frame that goes on after a graph break.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct LiveFrame {
    /// A Python function, which gives the code and the globals.
    pub function: Var,
    /// A position in the decoded instructions. The innermost frame has yet to run it. The others are inside
    /// the call at this position, whose operands have left their stack and whose result they wait for.
    pub at: u32,
    /// Locals, then cells, then free variables, as CPython numbers them. `None` is unbound or dead.
    pub locals: Vec<Option<Var>>,
    /// Bottom first. `None` is the null that marks a call without `self`.
    pub stack: Vec<Option<Var>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Ending {
    Return(Var),
    /// Run the innermost frame's next instruction for real, then go on with each frame from the inside out.
    Resume {
        /// Outermost first.
        frames: Vec<LiveFrame>,
        /// The exception that an open `except` or `finally` block of these frames is handling.
        handling: Option<Var>,
        /// The instruction needs a real frame around it, as `locals()` does: run the rest of its frame eagerly.
        rest_eagerly: bool,
    },
    /// Nothing was captured, and there are no actions: run the entry eagerly.
    Eager,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Script {
    pub vars: u32,
    pub actions: Vec<Action>,
    pub ending: Ending,
}
