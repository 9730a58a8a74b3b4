//! Decides which primitives share a kernel, and in what order the steps run.

mod anchors;
pub mod epilogue;
mod groups;
mod loops;
pub mod rows;
pub mod stage;

use rustc_hash::{FxHashMap, FxHashSet};

use self::anchors::Anchors;
use self::groups::{Group, Grouper};
use self::rows::Rows;
use self::stage::{Stage, stages_of};
use crate::Options;
use crate::emit::{Fused, emit};
use crate::facts::Facts;
use crate::prim::{Id, Kind, Prims, dense_like};

pub enum Task {
    Node(Id),
    Kernel(Box<Fused>),
}

enum Work {
    Step(Id),
    Stage(usize),
}

pub fn plan(prims: &mut Prims, facts: &Facts, options: &Options) -> Vec<Task> {
    let uses = prims.uses();
    let built = prims.nodes.len();
    // Work is shared at first. If that would put a huge tensor in memory, it is repeated instead.
    plan_with(prims, &uses, facts, options, false).unwrap_or_else(|| {
        prims.nodes.truncate(built);
        plan_with(prims, &uses, facts, options, true).expect("nothing avoidable is left")
    })
}

fn plan_with(prims: &mut Prims, uses: &[u32], facts: &Facts, options: &Options, repeat: bool) -> Option<Vec<Task>> {
    let anchors = anchors::choose(prims, uses, facts, repeat);
    let (work, stages) = list_work(prims, uses, &anchors, facts, options);
    let prims = &*prims;
    let mut stored = seen_outside_kernels(prims, uses, &work);
    let mut grouper = Grouper::new(Rows::new(prims, &stages, facts));
    for item in &work {
        match *item {
            Work::Step(id) => grouper.add_step(id),
            Work::Stage(number) => grouper.add_stage(number, stored.contains(&stages[number].node)),
        }
    }
    let (groups, mut rows) = grouper.finish();
    stored.extend(crossing_kernels(&groups, &stages));
    if !repeat && anchors.avoidable.iter().any(|id| stored.contains(id)) {
        return None;
    }
    let task = |group: &Group| match group.node {
        Some(id) => Task::Node(id),
        None => {
            let grid = rows.grid(&group.members, &group.rows, group.work);
            let members: Vec<&Stage> = group.members.iter().map(|member| &stages[*member]).collect();
            Task::Kernel(Box::new(emit(&members, &grid, &stored, prims, facts)))
        }
    };
    Some(groups.iter().map(task).collect())
}

fn list_work(
    prims: &mut Prims,
    uses: &[u32],
    anchors: &Anchors,
    facts: &Facts,
    options: &Options,
) -> (Vec<Work>, Vec<Stage>) {
    let (mut work, mut stages) = (Vec::new(), Vec::new());
    for id in prims.ids().filter(|id| uses[id.index()] > 0) {
        let is_step = matches!(
            prims[id].kind,
            Kind::Call(_)
                | Kind::MatMul { .. }
                | Kind::Convolution { .. }
                | Kind::Attention(_)
                | Kind::Assert(_)
                | Kind::Commit
        );
        if is_step || (anchors.contains(id) && !fits_a_kernel(prims, id, options)) {
            work.push(Work::Step(id));
        } else if anchors.contains(id) {
            let node = &mut prims.nodes[id.index()];
            node.strides.get_or_insert_with(|| dense_like(&node.sizes, &node.pace));
            let simplified = |mut stage| {
                loops::simplify(&mut stage, facts);
                stage
            };
            for mut stage in stages_of(id, prims, anchors, facts).into_iter().map(simplified) {
                let copies = loops::pack_operands(&mut stage, prims, facts);
                let copies = copies.into_iter().flat_map(|copy| stages_of(copy, prims, anchors, facts));
                for stage in copies.map(simplified).chain([stage]) {
                    work.push(Work::Stage(stages.len()));
                    stages.push(stage);
                }
            }
        }
    }
    (work, stages)
}

/// What does not fit only moves windows, which ATen can do.
fn fits_a_kernel(prims: &Prims, id: Id, options: &Options) -> bool {
    let fits = |id: Id| options.fuses_elements(prims[id].dtype, prims[id].device, &prims[id].sizes);
    let is_copy = matches!(prims[id].kind, Kind::Copy(_) | Kind::Assemble { .. } | Kind::Write { .. });
    let is_computed = |id: &Id| !matches!(prims[*id].kind, Kind::Window(_) | Kind::Input(_));
    let operands = prims[id].kind.operands();
    !is_copy || operands.iter().any(is_computed) || (fits(prims.owner(id)) && operands.into_iter().all(fits))
}

fn seen_outside_kernels(prims: &Prims, uses: &[u32], work: &[Work]) -> FxHashSet<Id> {
    let steps = work.iter().filter_map(|item| match item {
        Work::Step(id) => Some(*id),
        Work::Stage(_) => None,
    });
    let windows = steps.flat_map(|id| prims[id].kind.operands()).chain(prims.outputs.iter().flatten().copied());
    let mut seen: FxHashSet<Id> = windows.flat_map(|window| prims[window].kind.operands()).collect();
    for (id, _) in prims.ids().zip(uses).filter(|(_, uses)| **uses > 0) {
        match prims[id].kind {
            Kind::Reuse { memory, .. } => seen.insert(memory),
            Kind::Write { .. } => seen.insert(id),
            _ => false,
        };
    }
    seen
}

/// The nodes that more than one kernel touches, and those that no kernel computes.
fn crossing_kernels(groups: &[Group], stages: &[Stage]) -> Vec<Id> {
    let mut home: FxHashMap<Id, usize> = FxHashMap::default();
    let mut crossing = Vec::new();
    for (number, group) in groups.iter().enumerate() {
        for stage in group.members.iter().map(|member| &stages[*member]) {
            crossing.extend(stage.loads().map(|(root, ..)| root).filter(|root| home.get(root) != Some(&number)));
            if *home.entry(stage.node).or_insert(number) != number {
                crossing.push(stage.node);
            }
        }
    }
    crossing
}
