//! Finds how to get all that eager's nodes saved from what a part saves. Second derivatives need it.
//!
//! Mostly the first derivative has read the same values, so they are saved or a few nodes away. What is not, as the
//! masks of a fused attention may not be, is saved too, at the place where that takes the fewest bytes.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::graph::{Node, Op, Value};

use super::holding::Holding;
use super::saving::Choice;
use super::usage::{Usage, can_repeat};

pub struct Restorer<'g> {
    usage: &'g Usage<'g>,
    /// The nodes that made values in the traced graph, where the graph now has others or none.
    retired: FxHashMap<Value, &'g Node>,
}

/// The further bytes that must be saved to get a value, and the node that then makes it unless it is saved itself.
type Way<'g> = (i64, Option<&'g Node>);

impl<'g> Restorer<'g> {
    pub fn new(usage: &'g Usage<'g>, retired: &'g [Node]) -> Restorer<'g> {
        let made = |node: &'g Node| node.results.iter().flatten().map(move |value| (*value, node));
        Restorer { usage, retired: retired.iter().flat_map(made).collect() }
    }

    fn repeatable_makers(&self, value: Value) -> impl Iterator<Item = &'g Node> {
        let current = self.usage[value].maker.map(|position| &self.usage.graph.nodes[position]);
        let all = current.into_iter().chain(self.retired.get(&value).copied());
        all.filter(|node| can_repeat(node) && !matches!(node.op, Op::Attention(_)))
    }

    fn makers(&self, value: Value, holding: &Holding<'_>) -> impl Iterator<Item = &'g Node> {
        self.repeatable_makers(value).filter(|node| !holding.would_see_writes(node))
    }

    /// A node that can make a value again, unless the value was made outside these ranges of checkpoints.
    pub fn maker_within(&self, value: Value, ranges: &Range<usize>) -> Option<&'g Node> {
        let own = &self.usage[value];
        // A view enters the graph where it is first read, which may be the backward.
        let is_within =
            own.maker.is_none() || own.viewed.is_some() || own.checkpoint.is_some_and(|range| ranges.contains(&range));
        self.repeatable_makers(value).find(|_| is_within)
    }

    fn ways(
        &self,
        wanted: &[Value],
        holding: &Holding<'_>,
        is_free: impl Fn(Value) -> bool,
    ) -> FxHashMap<Value, Way<'g>> {
        let (mut ways, mut waiting) = (FxHashMap::<Value, Way<'g>>::default(), wanted.to_vec());
        while let Some(&value) = waiting.last() {
            if ways.contains_key(&value) || is_free(value) {
                ways.entry(value).or_insert((0, None));
                waiting.pop();
                continue;
            }
            let before = waiting.len();
            waiting.extend(
                self.makers(value, holding).flat_map(Node::operands).filter(|operand| !ways.contains_key(operand)),
            );
            if waiting.len() == before {
                let cost = |node: &Node| node.operands().iter().fold(0i64, |sum, it| sum.saturating_add(ways[it].0));
                let can_save = self.usage[value].in_forward && self.usage[value].viewed.is_none();
                let saving = (if can_save { self.usage.bytes(value) + 1 } else { i64::MAX }, None);
                let all = self.makers(value, holding).map(|node| (cost(node), Some(node))).chain([saving]);
                ways.insert(value, all.min_by_key(|way| way.0).unwrap_or(saving));
            }
        }
        ways
    }

    /// The nodes that make the `wanted` values, in order. What they start from is added to `saved`.
    pub fn nodes_for(
        &self,
        wanted: &[Value],
        Choice { saved, recomputed }: &mut Choice,
        holding: &Holding<'_>,
        outputs: &FxHashMap<Value, usize>,
    ) -> Vec<&'g Node> {
        // Were a recomputed value also held, the formulas would read the caller's tensor, which may have changed.
        let is_recomputed = |value: Value| self.usage[value].maker.is_some_and(|maker| recomputed.contains(&maker));
        let is_held = |value| holding.place(value).is_some() && !is_recomputed(value);
        let is_free = |value| saved.contains_key(&value) || is_held(value) || outputs.contains_key(&value);
        let ways = self.ways(wanted, holding, is_free);
        let (mut nodes, mut made, mut waiting) = (Vec::new(), FxHashSet::default(), wanted.to_vec());
        while let Some(&value) = waiting.last() {
            let before = waiting.len();
            match ways[&value].1 {
                _ if made.contains(&value) => {}
                None => _ = saved.entry(value).or_insert(holding.place(value)),
                Some(node) => {
                    waiting.extend(node.operands().into_iter().filter(|operand| !made.contains(operand)));
                    if waiting.len() > before {
                        continue;
                    }
                    nodes.push(node);
                    made.extend(
                        node.results.iter().flatten().filter(|it| ways.get(it).is_some_and(|way| way.1.is_some())),
                    );
                }
            }
            made.insert(value);
            waiting.pop();
        }
        nodes
    }
}
