//! Gathers stages into kernels, and puts kernels and other steps in order.
//!
//! A group stays *open*, with no place in the order, until a step outside it needs its results. Open groups
//! depend only on placed steps, so any two can merge without making a cycle.
//!
//! Take `h = x @ w; y = softmax(h + b); z = y @ v`, whose stages are a maximum, a sum and a division:
//!
//! | Added | What happens | Placed | Open |
//! |-|-|-|-|
//! | `x @ w` | A step is placed at once | product | |
//! | maximum | It follows the product | product | {maximum} |
//! | sum | It absorbs its open producer, as both work on the same rows | product | {maximum, sum} |
//! | division | The same | product | {maximum, sum, division} |
//! | `y @ v` | It needs the group's result, which places the group | product, kernel, product | |

use rustc_hash::FxHashMap;
use stoker_ir::Size;

use super::rows::{Rows, SERIAL_WORK, natural_rows};
use super::stage::{Op, Sink, Stage};
use crate::prim::{Id, Kind, Scalar};

/// Bounds on a kernel, which keep builds quick and this pass linear.
const MOST_STAGES: usize = 48;
const MOST_OPS: usize = 600;
/// Work so small that a launch of its own would cost more.
const TINY_WORK: i64 = 8192;
/// Writes to so many inputs are left apart, to become lists.
const MANY_WRITES: usize = 24;
/// How much larger than during the trace a symbolic size is assumed to get.
const GROWTH: i64 = 16;

#[derive(Clone, Default)]
pub struct Group {
    /// Stages in order. Empty for a step that is not a kernel, and for a group that has merged into another.
    pub members: Vec<usize>,
    /// The step, if it is not a kernel.
    pub node: Option<Id>,
    /// The row counts that suit it.
    pub rows: Vec<Size>,
    pub work: i64,
    ops: usize,
    /// Reads or writes memory as another type, which must then be in no other stage of the kernel.
    solitary: bool,
    /// The last placed step that it must follow.
    follows: usize,
    place: Option<usize>,
}

pub struct Grouper<'a> {
    pub rows: Rows<'a>,
    groups: Vec<Group>,
    group_of: Vec<usize>,
    /// Groups by place. The first is empty, and stands for the start.
    placed: Vec<usize>,
    /// Groups that nothing needed, each with the place that it goes right after.
    tucked: Vec<(usize, usize)>,
    /// Groups before this one are all placed or tucked.
    first_open: usize,
    stages_of: FxHashMap<Id, Vec<usize>>,
    step_of: FxHashMap<Id, usize>,
    last_reader: FxHashMap<Id, usize>,
    /// For each input, the stages of writes that have read it so far.
    writes_reading: FxHashMap<Id, Vec<usize>>,
    last_tiny: Option<usize>,
    lists_writes: bool,
    /// The place of the last commit or assertion, which no later stage may pass: its reads may rely on the latter.
    barrier: usize,
    /// The place of the last step that bound a late symbol.
    binding: usize,
}

impl<'a> Grouper<'a> {
    pub fn new(rows: Rows<'a>) -> Grouper<'a> {
        let writes = rows.stages.iter().filter(|stage| matches!(rows.prims[stage.node].kind, Kind::Write { .. }));
        Grouper {
            lists_writes: rows.facts.backend.takes_lists && writes.count() >= MANY_WRITES,
            group_of: vec![0; rows.stages.len()],
            rows,
            groups: vec![Group { place: Some(0), ..Group::default() }],
            placed: vec![0],
            tucked: Vec::new(),
            first_open: 1,
            stages_of: FxHashMap::default(),
            step_of: FxHashMap::default(),
            last_reader: FxHashMap::default(),
            writes_reading: FxHashMap::default(),
            last_tiny: None,
            barrier: 0,
            binding: 0,
        }
    }

    pub fn finish(mut self) -> (Vec<Group>, Rows<'a>) {
        self.tuck_open_groups();
        let placed = self.placed.iter().enumerate().map(|(place, group)| (place, *group));
        let mut order: Vec<(usize, usize)> = placed.chain(self.tucked).collect();
        order.sort_by_key(|(place, _)| *place);
        let groups = order.into_iter().map(|(_, group)| std::mem::take(&mut self.groups[group]));
        (groups.filter(|group| group.node.is_some() || !group.members.is_empty()).collect(), self.rows)
    }

    /// Runs each as early as it can, which frees its operands.
    fn tuck_open_groups(&mut self) {
        for number in self.first_open..self.groups.len() {
            if self.groups[number].place.is_none() && self.join_producer(number).is_none() {
                let group = &mut self.groups[number];
                group.place = Some(group.follows);
                self.tucked.push((group.follows, number));
            }
        }
        self.first_open = self.groups.len();
    }

    fn place(&mut self, group: usize) -> usize {
        let place = self.groups[group].place.or_else(|| self.join_producer(group)).unwrap_or_else(|| {
            self.placed.push(group);
            self.placed.len() - 1
        });
        *self.groups[group].place.insert(place)
    }

    /// Moves a group that can grow no more into the last kernel that it depends on, and gives that one's place.
    fn join_producer(&mut self, number: usize) -> Option<usize> {
        let group = self.groups[number].clone();
        let home = self.placed[group.follows];
        if group.members.is_empty() || !self.join_placed(&group, home) {
            return None;
        }
        group.members.iter().for_each(|member| self.group_of[*member] = home);
        self.groups[number] = Group { place: Some(group.follows), ..Group::default() };
        Some(group.follows)
    }

    /// The groups that fill this memory.
    fn producers(&self, mut id: Id) -> Vec<usize> {
        loop {
            match &self.rows.prims[id].kind {
                Kind::Window(at) => id = at.root,
                Kind::Returned(step) | Kind::Reuse { after: Some(step), .. } => id = *step,
                Kind::Reuse { memory, after: None } => id = *memory,
                _ => {
                    let stages = self.stages_of.get(&id).into_iter().flatten().map(|stage| self.group_of[*stage]);
                    return stages.chain(self.step_of.get(&id).copied()).collect();
                }
            }
        }
    }

    fn writes_input(&self, kind: &Kind) -> bool {
        let prims = self.rows.prims;
        let is_input = |window: &Id| matches!(&prims[*window].kind, Kind::Window(at) if matches!(prims[at.root].kind, Kind::Input(_)));
        matches!(kind, Kind::Call(call) if call.op.mutated == [0]) && kind.operands().first().is_some_and(is_input)
    }

    pub fn add_step(&mut self, id: Id) {
        let kind = &self.rows.prims[id].kind;
        // What eager would have raised before it touched an input must be found before this does.
        if matches!(kind, Kind::Commit) || self.writes_input(kind) {
            self.tuck_open_groups();
        }
        for producer in kind.operands().into_iter().flat_map(|operand| self.producers(operand)).collect::<Vec<_>>() {
            self.place(producer);
        }
        self.groups.push(Group { node: Some(id), ..Group::default() });
        self.step_of.insert(id, self.groups.len() - 1);
        let place = self.place(self.groups.len() - 1);
        match kind {
            Kind::Commit | Kind::Assert(_) => self.barrier = place,
            Kind::Call(call) if !call.op.binds.is_empty() => self.binding = place,
            _ => {}
        }
    }

    /// `is_stored` says that its result goes to memory whatever kernel it is in.
    pub fn add_stage(&mut self, number: usize, is_stored: bool) {
        let (prims, stage) = (self.rows.prims, &self.rows.stages[number]);
        let mut group = self.alone(number);
        for producer in self.must_follow(number) {
            if !self.absorb(&mut group, producer) {
                group.follows = group.follows.max(self.place(producer));
            }
        }

        let is_listed = self.lists_writes && matches!(prims[stage.node].kind, Kind::Write { .. });
        let (large_reads, is_tiny) = (self.large_reads(stage), group.work <= TINY_WORK && !is_listed);
        let fellow_readers = large_reads.iter().filter_map(|root| self.last_reader.get(root).copied());
        let most = self.rows.facts.backend.most_tiny_stages;
        let has_room = |last: &usize| self.groups[self.group_of[*last]].members.len() < most;
        let siblings: Vec<usize> = self
            .last_piece(stage)
            .into_iter()
            .chain(fellow_readers)
            .chain(self.last_tiny.filter(|last| is_tiny && has_room(last)))
            .collect();
        // An early place would keep what reads this result out of its kernel, unless that reads memory anyway.
        let may_go_early = (is_stored || stage.sink != Sink::Store || is_tiny)
            && group.members.len() == 1
            && !matches!(prims[stage.node].kind, Kind::Assemble { .. });
        let early_home = may_go_early.then(|| self.join_earlier(&group, &siblings)).flatten();
        let home = early_home.unwrap_or_else(|| self.open_with(group, &siblings));

        self.groups[home].members.iter().for_each(|member| self.group_of[*member] = home);
        self.stages_of.entry(stage.node).or_default().push(number);
        self.last_reader.extend(large_reads.into_iter().map(|root| (root, number)));
        if self.groups[home].work <= TINY_WORK {
            self.last_tiny = Some(number);
        }
    }

    /// The stage before this one that writes the same tensor.
    fn last_piece(&self, stage: &Stage) -> Option<usize> {
        self.stages_of.get(&stage.node)?.last().copied()
    }

    /// The groups that make what a stage reads, or read what it overwrites. The heaviest come first.
    fn must_follow(&mut self, number: usize) -> Vec<usize> {
        let (prims, stage) = (self.rows.prims, &self.rows.stages[number]);
        let mut groups: Vec<usize> = stage.loads().flat_map(|(root, ..)| self.producers(root)).collect();
        if prims[stage.node].kind.is_layered() {
            groups.extend(self.last_piece(stage).map(|piece| self.group_of[piece]));
        }
        if let Kind::Write { input, .. } = prims[stage.node].kind {
            groups.extend(self.writes_reading.get(&input).into_iter().flatten().map(|reader| self.group_of[*reader]));
            stage.loads().for_each(|(root, ..)| self.writes_reading.entry(root).or_default().push(number));
        }
        groups.sort_unstable();
        groups.dedup();
        groups.sort_by_key(|group| std::cmp::Reverse(self.groups[*group].work));
        groups
    }

    /// The tensors that a stage reads about whole. Stages that each read a small part seldom read the same part.
    fn large_reads(&self, stage: &Stage) -> Vec<Id> {
        let (prims, facts) = (self.rows.prims, self.rows.facts);
        let iterations = facts.hint(&stage.iterations());
        let about_as_many = iterations / 4..=iterations.saturating_mul(4);
        let roots = stage.loads().map(|(root, ..)| root);
        roots.filter(|root| about_as_many.contains(&facts.hint_product(&prims[*root].sizes))).collect()
    }

    /// Moves a group into the placed kernel that it follows, or into a sibling's, and gives the one that took it.
    fn join_earlier(&mut self, group: &Group, siblings: &[usize]) -> Option<usize> {
        let of_siblings = siblings.iter().map(|stage| self.group_of[*stage]);
        let candidates: Vec<usize> = [self.placed[group.follows]].into_iter().chain(of_siblings).collect();
        candidates.into_iter().find(|other| self.join_placed(group, *other))
    }

    /// Leaves a group open, with those of its siblings' groups that are open and fit.
    fn open_with(&mut self, mut group: Group, siblings: &[usize]) -> usize {
        siblings.iter().for_each(|sibling| _ = self.absorb(&mut group, self.group_of[*sibling]));
        self.groups.push(group);
        self.groups.len() - 1
    }

    fn alone(&self, number: usize) -> Group {
        let (prims, facts, stage) = (self.rows.prims, self.rows.facts, &self.rows.stages[number]);
        let is_plain = |id: Id, dtype| {
            prims[prims.owner(id)].dtype == dtype && !matches!(prims[id].kind, Kind::Reuse { after: None, .. })
        };
        let plain_sink = stage.sink == Sink::Check || is_plain(stage.node, stage.dtype());
        let work = stage.work();
        Group {
            members: vec![number],
            rows: natural_rows(stage),
            work: facts.hint(&work).saturating_mul(if work.as_const().is_some() { 1 } else { GROWTH }),
            ops: stage.ops.len(),
            solitary: !plain_sink || !stage.loads().all(|(root, _, dtype)| is_plain(root, dtype)),
            follows: if self.is_late(stage) { self.barrier.max(self.binding) } else { self.barrier },
            ..Group::default()
        }
    }

    fn is_late(&self, stage: &Stage) -> bool {
        let (facts, node) = (self.rows.facts, &self.rows.prims[stage.node]);
        let mut sizes = stage.indices().chain(&stage.extents).chain(&node.sizes).chain(node.strides.iter().flatten());
        let late_scalar = |(op, _): &(Op, _)| matches!(op, Op::Scalar(Scalar::Real(real)) if facts.is_late_real(real));
        sizes.any(|size| facts.is_late(size)) || stage.ops.iter().any(late_scalar)
    }

    /// Takes an open group into `group`, if they fit together.
    fn absorb(&mut self, group: &mut Group, other: usize) -> bool {
        if self.groups[other].place.is_some() {
            return false;
        }
        let Some(merged) = self.merged(group, other) else { return false };
        *group = merged;
        self.groups[other] = Group::default();
        true
    }

    fn join_placed(&mut self, group: &Group, other: usize) -> bool {
        let place = self.groups[other].place.filter(|place| *place >= group.follows && self.placed[*place] == other);
        let Some(merged) = place.and_then(|_| self.merged(group, other)) else { return false };
        self.groups[other] = Group { place, ..merged };
        true
    }

    fn merged(&mut self, a: &Group, other: usize) -> Option<Group> {
        let (b, facts) = (&self.groups[other], self.rows.facts);
        let too_large = a.members.len() + b.members.len() > MOST_STAGES || a.ops + b.ops > MOST_OPS;
        if b.members.is_empty() || a.solitary || b.solitary || too_large {
            return None;
        }
        let mut members = [a.members.as_slice(), b.members.as_slice()].concat();
        members.sort_unstable();
        let shared = self.rows.shared_nodes(&members);
        let mut rows = a.rows.clone();
        rows.extend(b.rows.iter().filter(|count| !a.rows.contains(count)).cloned());
        rows.retain(|count| self.rows.suit(&members, &shared, count));

        let parallelism =
            |rows: &[Size]| rows.iter().map(|count| facts.hint(count).min(facts.backend.breadth.rows)).max();
        let work = a.work.saturating_add(b.work);
        let heavier = if a.work > b.work { a } else { b };
        let needed = |group: &Group| parallelism(&group.rows).filter(|_| group.work > SERIAL_WORK);
        let needed = needed(a).max(needed(b)).max(parallelism(&heavier.rows).filter(|_| work > SERIAL_WORK));
        (parallelism(&rows) >= needed.max(Some(0))).then(|| Group {
            members,
            rows,
            work,
            ops: a.ops + b.ops,
            follows: a.follows.max(b.follows),
            ..Group::default()
        })
    }
}
