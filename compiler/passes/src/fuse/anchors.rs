//! Chooses the *anchors*: the nodes that get a loop of their own. All others are computed where they are used.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use stoker_ir::Size;

use crate::facts::Facts;
use crate::prim::{Id, Kind, Map, Node, Prims};

/// Repeating this many instructions costs no more than keeping their result, however often that is asked for.
const CHEAP: i64 = 3;
/// Up to so many times over, the back end says what is cheap.
const FEW_TIMES: i64 = 4;
/// Bounds on how often one node, and on how long a chain of nodes, is inlined.
const MOST_DEMANDS: usize = 16;
const LONGEST_CHAIN: u32 = 64;
/// From this many elements on, a tensor made only of broadcasts is better computed twice than stored.
const HUGE: i64 = 1 << 18;

/// One way in which a loop indexes a node, and how many elements it asks for.
#[derive(Clone, Copy)]
struct Demand {
    path: u64,
    elements: i64,
}

/// What it takes to compute a node again.
#[derive(Clone, Copy, Default)]
struct Cone {
    instructions: i64,
    /// Tensors of its own size that it reads.
    reads: i64,
    /// Whether even the nodes that it shares with others read none.
    from_broadcasts: bool,
}

impl Cone {
    const READ: Cone = Cone { instructions: 0, reads: 1, from_broadcasts: false };
    const FREE: Cone = Cone { instructions: 0, reads: 0, from_broadcasts: true };

    fn is_cheap(self, instructions: i64) -> bool {
        self.instructions <= instructions && self.reads <= 1
    }
}

pub struct Anchors {
    chosen: Vec<bool>,
    /// Chosen only to share work, though they are huge and need little to be computed again.
    pub avoidable: Vec<Id>,
}

impl Anchors {
    pub fn contains(&self, id: Id) -> bool {
        self.chosen.get(id.index()).is_some_and(|chosen| *chosen)
    }
}

pub fn choose(prims: &Prims, uses: &[u32], facts: &Facts, repeat_avoidable: bool) -> Anchors {
    let live = || prims.ids().filter(|id| uses[id.index()] > 0);
    let mut required = vec![false; prims.nodes.len()];
    for id in live() {
        match &prims[id].kind {
            Kind::Window(at) => required[at.root.index()] = true,
            Kind::Reuse { memory, .. } => required[memory.index()] = true,
            _ => {}
        }
    }
    let cones = cones(prims, uses, &required, facts.backend.cheap_instructions);
    let mut anchors = Anchors { chosen: vec![false; prims.nodes.len()], avoidable: Vec::new() };
    let mut demands: Vec<Vec<Demand>> = vec![Vec::new(); prims.nodes.len()];
    let mut chains = vec![0; prims.nodes.len()];
    let elements = |id: Id| facts.hint_product(&prims[id].sizes);
    for id in live().rev() {
        let (own, chain) = (std::mem::take(&mut demands[id.index()]), chains[id.index()]);
        let mut pass_on = |operand: Id, demand: Demand, chain: u32| {
            let known = &mut demands[operand.index()];
            if known.len() <= MOST_DEMANDS && known.iter().all(|other| other.path != demand.path) {
                known.push(demand);
            }
            chains[operand.index()] = chains[operand.index()].max(chain);
        };
        let is_anchor = match &prims[id].kind {
            Kind::View { source, index, lookups } => {
                // A gather goes lane by lane, while its stored result is read in vectors.
                let is_broadcast =
                    own.iter().any(|demand| demand.elements / FEW_TIMES > elements(id)) && elements(id) > 1;
                // Other views cost nothing, and views of them are one view.
                let is_anchor = !lookups.is_empty() && (required[id.index()] || chain > LONGEST_CHAIN || is_broadcast);
                for demand in own.iter().filter(|_| !is_anchor) {
                    let path = FxBuildHasher.hash_one((demand.path, index, lookups));
                    pass_on(*source, Demand { path, ..*demand }, chain + 1);
                    lookups.iter().for_each(|(values, _)| pass_on(*values, *demand, chain + 1));
                }
                is_anchor
            }
            Kind::Map(op, operands) => {
                let asked = own.iter().fold(0, |sum: i64, demand| sum.saturating_add(demand.elements));
                let cone = cones[id.index()];
                let cheap = if asked / FEW_TIMES <= elements(id) { facts.backend.cheap_instructions } else { CHEAP };
                // A single number is computed outside the loops anyway.
                let repeated = asked > elements(id) && elements(id) > 1 && !cone.is_cheap(cheap);
                // Where memory sets the pace, it is better to keep the narrower operand.
                let widens = *op == Map::Cast && prims[operands[0]].dtype.bytes() < prims[id].dtype.bytes();
                let repeated = repeated && !(widens && facts.backend.lanes_are_threads);
                let avoidable = repeated && cone.from_broadcasts && elements(id) >= HUGE;
                let forced = required[id.index()] || own.len() > MOST_DEMANDS || chain > LONGEST_CHAIN;
                if avoidable && !forced {
                    anchors.avoidable.push(id);
                }
                let is_anchor = forced || (repeated && !(avoidable && repeat_avoidable));
                for demand in own.iter().filter(|_| !is_anchor) {
                    operands.iter().for_each(|operand| pass_on(*operand, *demand, chain + 1));
                }
                is_anchor
            }
            Kind::Fold { .. } | Kind::Partial { .. } | Kind::Copy(_) | Kind::Check(_) => true,
            Kind::Join(_) | Kind::Assemble { .. } | Kind::Write { .. } => true,
            Kind::Input(_) | Kind::Constant(_) | Kind::Empty | Kind::Returned(_) | Kind::Reuse { .. } => false,
            Kind::Call(_) | Kind::MatMul { .. } | Kind::Convolution { .. } | Kind::Assert(_) | Kind::Commit => false,
            Kind::Attention(_) | Kind::Window(_) | Kind::Scalar(_) | Kind::Index(_) => false,
        };
        if is_anchor {
            anchors.chosen[id.index()] = true;
            let is_gather = matches!(prims[id].kind, Kind::View { .. });
            let one_loop = matches!(prims[id].kind, Kind::Map(..));
            for (position, operand) in prims[id].kind.operands().into_iter().enumerate() {
                // Inputs that are updated together are written in one loop.
                let own = (!matches!(prims[id].kind, Kind::Write { .. }))
                    .then_some((id, if one_loop { 0 } else { position }));
                let path = FxBuildHasher.hash_one(own);
                pass_on(operand, Demand { path, elements: elements(if is_gather { id } else { operand }) }, 0);
            }
        }
    }
    anchors
}

fn cones(prims: &Prims, uses: &[u32], required: &[bool], cheap: i64) -> Vec<Cone> {
    let is_broadcast =
        |node: &Node| node.pace.iter().zip(&node.sizes).any(|(step, size)| *step == 0 && *size != Size::ONE);
    let mut cones: Vec<Cone> = Vec::with_capacity(prims.nodes.len());
    for node in &prims.nodes {
        // A node that is shared and not cheap will probably be an anchor.
        let of = |id: &Id| match cones[id.index()] {
            _ if required[id.index()] => Cone::READ,
            cone if uses[id.index()] > 1 && !cone.is_cheap(cheap) => {
                Cone { from_broadcasts: cone.from_broadcasts, ..Cone::READ }
            }
            cone => cone,
        };
        let both = |a: Cone, b: Cone| Cone {
            instructions: a.instructions.saturating_add(b.instructions),
            reads: a.reads.saturating_add(b.reads),
            from_broadcasts: a.from_broadcasts && b.from_broadcasts,
        };
        cones.push(match &node.kind {
            Kind::Scalar(_) | Kind::Index(_) => Cone::FREE,
            Kind::Window(_) | Kind::View { .. } if is_broadcast(node) => Cone::FREE,
            Kind::View { source, .. } => of(source),
            Kind::Map(op, operands) => {
                operands.iter().map(of).fold(Cone { instructions: op.cost(), ..Cone::FREE }, both)
            }
            _ => Cone::READ,
        });
    }
    cones
}
