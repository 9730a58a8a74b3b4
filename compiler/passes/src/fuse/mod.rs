//! Orders the steps of a program.

use stoker_ir::loops::Kernel;
use stoker_ir::{Real, Size};

use crate::Options;
use crate::facts::Facts;
use crate::prim::{Id, Kind, Prims};

pub struct Fused {
    pub kernel: Kernel,
    pub buffers: Vec<(Id, Size)>,
    pub ints: Vec<Size>,
    pub reals: Vec<Real>,
    pub work: Size,
    pub origins: Vec<usize>,
}

pub enum Task {
    Node(Id),
    Kernel(Box<Fused>),
}

pub fn plan(prims: &mut Prims, _: &Facts, _: &Options) -> Vec<Task> {
    let uses = prims.uses();
    let is_step = |id: &Id| {
        let kind = &prims[*id].kind;
        matches!(
            kind,
            Kind::Call(_) | Kind::Assert(_) | Kind::Commit | Kind::Copy(_) | Kind::Assemble { .. } | Kind::Write { .. }
        )
    };
    prims.ids().filter(|id| uses[id.index()] > 0).filter(is_step).map(Task::Node).collect()
}
