//! Finds what a checkpoint's nodes must compute again from the weights inside it, as those are by then.
//!
//! Eager keeps nothing of a checkpoint but its arguments, so its backward follows a write to any other tensor that the
//! checkpoint read. A compiled backward may keep more. After such a write these graphs give eager's nodes their values.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rustc_hash::FxHashSet;
use stoker_ir::graph::{Node, Value};
use stoker_ir::history::Part;
use stoker_ir::program::Rerun;

use super::holding::Holding;
use super::local::Local;
use super::restoring::Restorer;
use super::usage::Usage;

/// A [`Rerun`], with nodes of the joint graph.
pub struct Sketch<'g> {
    members: Vec<usize>,
    takes: Vec<Value>,
    gives: Vec<Value>,
    nodes: Vec<&'g Node>,
}

impl Sketch<'_> {
    pub fn finish(self, usage: &Usage<'_>) -> Rerun {
        let Sketch { members, takes, gives, nodes } = self;
        let inputs: Vec<_> = takes.iter().map(|value| (*value, usage.graph.ty(*value))).collect();
        let outputs: Vec<_> = gives.iter().copied().map(Some).collect();
        let graph = Local::new(usage.graph, &inputs, &[], &nodes, &outputs).into_graph();
        Rerun { members, takes, gives, graph }
    }
}

fn saved_by(part: &Part, member: usize) -> impl Iterator<Item = Value> {
    part.members[member].slots().into_iter().filter_map(|slot| slot.saved)
}

/// The nodes, in order, that lead inside a checkpoint from a weight that may have been written to the `wanted` values.
fn following_weights<'g>(
    restorer: &Restorer<'g>,
    holding: &Holding<'_>,
    ranges: &Range<usize>,
    wanted: &BTreeSet<Value>,
) -> Vec<&'g Node> {
    let (mut nodes, mut changing, mut seen) = (Vec::new(), FxHashSet::default(), FxHashSet::default());
    let mut waiting: Vec<(Value, bool)> = wanted.iter().map(|value| (*value, false)).collect();
    while let Some((value, has_operands)) = waiting.pop() {
        let Some(node) = restorer.maker_within(value, ranges) else { continue };
        if !has_operands {
            if seen.insert(value) {
                waiting.push((value, true));
                waiting.extend(node.operands().into_iter().map(|operand| (operand, false)));
            }
        } else if !changing.contains(&value)
            && node.operands().into_iter().any(|operand| changing.contains(&operand) || holding.is_peeked(operand))
        {
            changing.extend(node.results.iter().flatten().copied());
            nodes.push(node);
        }
    }
    nodes
}

pub fn sketch<'g>(part: &Part, restorer: &Restorer<'g>, holding: &Holding<'_>) -> Vec<Sketch<'g>> {
    // By its first range, where a checkpoint's last one ends, and its members.
    let mut checkpoints = BTreeMap::<usize, (usize, Vec<usize>)>::new();
    for (position, member) in part.members.iter().enumerate().filter(|_| part.can_unfold()) {
        if let Some(ranges) = &member.checkpoint {
            let (end, members) = checkpoints.entry(ranges.start).or_default();
            *end = ranges.end.max(*end);
            members.push(position);
        }
    }
    let of_checkpoint = |(start, (end, members)): (usize, (usize, Vec<usize>))| {
        let wanted: BTreeSet<Value> = members.iter().flat_map(|member| saved_by(part, *member)).collect();
        let nodes = following_weights(restorer, holding, &(start..end), &wanted);
        let made: FxHashSet<Value> = nodes.iter().flat_map(|node| node.results.iter().flatten()).copied().collect();
        let takes: BTreeSet<Value> =
            nodes.iter().flat_map(|node| node.operands()).filter(|it| !made.contains(it)).collect();
        let gives = wanted.into_iter().filter(|value| made.contains(value)).collect();
        Sketch { members, takes: takes.into_iter().collect(), gives, nodes }
    };
    checkpoints.into_iter().map(of_checkpoint).filter(|sketch| !sketch.nodes.is_empty()).collect()
}

/// The values that must be restored, each with a member that needs it.
pub fn needs(part: &Part, sketches: &[Sketch<'_>]) -> Vec<(usize, Value)> {
    let mut needs = Vec::new();
    for member in 0..part.members.len() {
        let rerun = sketches.iter().find(|sketch| sketch.members.contains(&member));
        let is_rerun = |value: &Value| rerun.is_some_and(|sketch| sketch.gives.binary_search(value).is_ok());
        let (fresh, kept): (Vec<Value>, Vec<Value>) = saved_by(part, member).partition(is_rerun);
        let taken = rerun.filter(|_| !fresh.is_empty()).into_iter().flat_map(|sketch| &sketch.takes);
        needs.extend(kept.iter().chain(taken).map(|value| (member, *value)));
    }
    needs
}
