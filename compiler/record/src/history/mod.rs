//! Turns the history that autograd gave a segment's stand-ins into the parts of a [`Backward`].
//!
//! `origins` notes the call behind each node while the code is traced. At the end `nodes` reads the graph,
//! `partition` shares it out, `formulas` records each part's backward, and `members` writes down its nodes.

mod formulas;
mod members;
mod nodes;
pub mod origins;
mod partition;

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::Operator;
use stoker_ir::graph::Base;
use stoker_ir::history::{Backward, Edge, Kind, Outlet, Part, Source, WayBack};

use self::formulas::Writer;
pub use self::nodes::leaves;
use self::nodes::{Node, Nodes, Target};
use self::origins::{Maker, uses};
use self::partition::Sketch;
use crate::arguments::Operand;
use crate::session::Session;
use crate::tape::StorageId;
use crate::{Failure, Obj, TensorId, unsupported};

/// With more results than this, only the formula for all of them is recorded. Any other is left to eager's node.
const MOST_OUTLETS_FOR_PATTERNS: usize = 3;

/// A tensor that the caller gets.
pub struct Shown<'py> {
    pub id: TensorId,
    /// Its `grad_fn`.
    pub history: Obj<'py>,
}

/// A view that the caller gets, by position among the outputs, with the tensor whose history it must lead to.
pub struct ShownView<'py> {
    pub output: usize,
    pub view: Shown<'py>,
    pub base: Shown<'py>,
}

/// For memory that the caller gets in several tensors, a stand-in for each count of writes, starting with the base's.
pub type Counters = FxHashMap<StorageId, Vec<TensorId>>;

/// `results` goes by the graph's. `None` if none of them, and no view, has a history.
pub fn record<'py>(
    this: &Bound<'py, Session>,
    results: &[Shown<'py>],
    views: &[ShownView<'py>],
    counters: &Counters,
) -> Result<Option<Backward>, Failure> {
    let (py, session) = (this.py(), this.get());
    let shown = results.iter().chain(views.iter().map(|view| &view.view));
    let histories: Vec<_> = shown.map(|shown| shown.history.clone()).filter(|history| !history.is_none()).collect();
    if histories.is_empty() {
        return Ok(None);
    }
    let nodes = Nodes::behind(this, &histories)?;
    let target = |shown: &Shown<'py>| {
        let tensor = session.tape().object(py, shown.id);
        nodes.target_of(&tensor, &shown.history)
    };
    let mut plan = Plan { sketches: sketch(session, py, &nodes.list), results: FxHashMap::default() };
    for (position, shown) in results.iter().enumerate() {
        target(shown)?.into_iter().try_for_each(|target| plan.show_result(target, position))?;
    }
    let mut view_targets = Vec::new();
    for ShownView { output, view, base } in views {
        let input = session.tape().position_of_input(base.id).map(Target::Input);
        let ends = [view.id, base.id];
        let (view, base) = target(view)?.zip(target(base)?.or(input)).ok_or_else(untraceable_view)?;
        check_unmoved(session, ends, &plan.show_view(&nodes.list, view, base)?)?;
        view_targets.push((*output, ends[0], view));
    }

    let recorded = {
        let _plain = session.torch.with_grad(false);
        plan.into_backward(this, nodes.list, &memory_of(session, results, counters), view_targets)
    };
    session.tape().in_backward = false;
    recorded.map(Some).map_err(|failure| match failure {
        Failure::Fault(_) => failure,
        // Eager would raise only once the backward is asked for.
        _ => Failure::Unsupported(format!("the backward cannot be recorded: {failure}")),
    })
}

fn untraceable_view() -> Failure {
    Failure::Unsupported("results that share memory but not their autograd history".into())
}

/// A view is taken again from its history, which knows nothing of a `t_` or the like under `no_grad`.
fn check_unmoved(session: &Session, [view, base]: [TensorId; 2], steps: &[&Operand]) -> Result<(), Failure> {
    let [view, base] = [view, base].map(|tensor| Operand::of(&session.tape(), tensor));
    let place = |it: &Operand| (session.symbols.simplify(&it.ty), session.symbols.simplify(&it.offset));
    let all: Vec<_> = [&view].into_iter().chain(steps.iter().copied()).chain([&base]).map(place).collect();
    if all.chunks(2).any(|pair| pair[0] != pair[1]) {
        return unsupported("a view whose sizes or strides, or its base's, were changed without autograd");
    }
    Ok(())
}

/// The memory that the caller can write to, with its [`Counters`].
type Memory = FxHashMap<StorageId, (Base, Vec<TensorId>)>;

fn memory_of(session: &Session, results: &[Shown<'_>], counters: &Counters) -> Memory {
    let tape = session.tape();
    let results = results.iter().enumerate().map(|(at, result)| (Base::Result(at), result.id));
    let inputs =
        tape.drafts[tape.segment].inputs.iter().enumerate().map(|(at, input)| (Base::Input(at), input.stand_in));
    let entry = |(base, tensor): (Base, TensorId)| {
        let storage = tape.storage_of(tensor);
        (storage, (base, counters.get(&storage).cloned().unwrap_or_else(|| vec![tensor])))
    };
    results.chain(inputs).map(entry).collect()
}

fn sketch(session: &Session, py: Python<'_>, nodes: &[Node<'_>]) -> Vec<Sketch> {
    let (tape, mut counted) = (session.tape(), FxHashSet::default());
    let draft = &tape.drafts[tape.segment];
    let of = |node: &Node<'_>| {
        let (origin, mut sketch) = (&node.origin, Sketch::default());
        for target in node.targets() {
            match target {
                Target::Node { node, result } => sketch.next.push((node, result)),
                Target::Input(input) if draft.inputs[input].history.is_none(py) => {
                    let ty = draft.graph.ty(draft.inputs[input].value);
                    let bytes = session.symbols.hint(&ty.numel()) * ty.dtype.bytes() as i64;
                    sketch.new_weights += if counted.insert(input) { bytes } else { 0 };
                    sketch.has_weights = true;
                }
                Target::Input(_) => {}
            }
        }
        (sketch.only_adapts, sketch.fills) = match origin.maker {
            Maker::Operator(operator) => (operator.is_view() || operator.id == Operator::ToCopy, operator.is_view()),
            Maker::Function(_) => (false, true),
            Maker::OnSubclass | Maker::SubclassFunction => (false, false),
        };
        let checkpoint = origin.checkpoint.as_ref().map(|checkpoint| checkpoint.ranges.end);
        Sketch { checkpoint, is_root: node.is_spent, fills: sketch.fills || node.is_spent, ..sketch }
    };
    let mut sketches: Vec<Sketch> = nodes.iter().map(of).collect();
    // A part cannot hand a wrapper on, so these are not cut for their weights' sake.
    if nodes.iter().any(Node::is_on_subclass) {
        sketches.iter_mut().for_each(|sketch| sketch.new_weights = 0);
    }
    sketches
}

struct Plan {
    sketches: Vec<Sketch>,
    /// The graph's results that have a history, by position.
    results: FxHashMap<Target, usize>,
}

impl Plan {
    fn show(&mut self, node: usize, result: usize) {
        self.sketches[node].is_root = true;
        self.sketches[node].shown.push(result);
    }

    fn show_result(&mut self, target: Target, position: usize) -> Result<(), Failure> {
        match (target, self.results.insert(target, position)) {
            (Target::Node { node, result }, None) => self.show(node, result),
            _ => return unsupported("two tensors that have one history"),
        }
        Ok(())
    }

    /// Every view on the way from the base is really taken. Gives the result and the operand of each, from the last.
    fn show_view<'n>(
        &mut self,
        nodes: &'n [Node<'_>],
        mut view: Target,
        base: Target,
    ) -> Result<Vec<&'n Operand>, Failure> {
        let mut steps = Vec::new();
        while view != base {
            let Target::Node { node, result } = view else { return Err(untraceable_view()) };
            view =
                nodes[node].targets().next().filter(|_| nodes[node].origin.is_view()).ok_or_else(untraceable_view)?;
            self.show(node, result);
            self.sketches[node].stands_alone = true;
            steps.extend([&nodes[node].result(result).operand, &uses(&nodes[node].origin.args)[0].operand]);
        }
        Ok(steps)
    }

    fn way_back(&self, nodes: &[Node<'_>], node: usize, views: &[(usize, TensorId, Target)]) -> WayBack {
        let own = &nodes[node];
        if own.origin.base.is_none() || !self.results.contains_key(&Target::Node { node, result: 0 }) {
            return WayBack::Operator;
        }
        // Autograd takes the view again straight after the write.
        let is_held = nodes.get(node + 1).is_some_and(|next| next.call == own.call + 1);
        match views.iter().find(|(_, view, _)| *view == uses(&own.origin.args)[0].operand.id) {
            Some((output, ..)) => WayBack::View(*output),
            None if is_held => WayBack::Base,
            None => WayBack::Operator,
        }
    }

    fn into_backward<'py>(
        self,
        this: &Bound<'py, Session>,
        mut nodes: Vec<Node<'py>>,
        memory: &Memory,
        views: Vec<(usize, TensorId, Target)>,
    ) -> Result<Backward, Failure> {
        let first_node = this.get().tape().start_backward();
        // Eager's nodes read the caller's memory, in which they see a later write through `.data`.
        this.get().tape().forget_written(|storage| memory.contains_key(&storage));
        let (roots, outlets) = (partition::roots(&self.sketches), partition::used_results(&self.sketches));
        let mut groups = vec![Vec::new(); nodes.len()];
        roots.iter().enumerate().for_each(|(node, root)| groups[*root].push(node));
        groups.retain(|members| !members.is_empty());
        let edge = |target: Target| match target {
            Target::Input(input) => Edge::Input(input),
            Target::Node { node, result } => Edge::Part {
                part: groups.partition_point(|members| members[members.len() - 1] < node),
                outlet: outlets[node].partition_point(|own| *own < result),
            },
        };

        let fragile = members::fragile_views(this, &nodes)?;
        let mut writer = Writer { this, nodes: &mut nodes, layouts: FxHashMap::default(), communicating: Vec::new() };
        let mut parts = Vec::new();
        for members in groups.iter().rev() {
            let root = members[members.len() - 1];
            if outlets[root].iter().any(|it| this.get().tape().is_shell(writer.nodes[root].result(*it).operand.id)) {
                return unsupported("a DTensor or jagged tensor from which several results are differentiated");
            }
            let (mut exits, mut numbers) = (Vec::new(), FxHashMap::default());
            for target in members.iter().flat_map(|member| writer.nodes[*member].targets()) {
                if !matches!(target, Target::Node { node, .. } if roots[node] == root) && !numbers.contains_key(&target)
                {
                    numbers.insert(target, exits.len());
                    exits.push(target);
                }
            }
            let kind = match &self.sketches[root] {
                _ if writer.nodes[root].is_spent => Kind::Spent,
                Sketch { stands_alone: true, .. } => Kind::View,
                Sketch { fills, .. } => {
                    let formula = |arrived: Vec<bool>| writer.formula(members, &outlets[root], &arrived, &exits);
                    let formulas = patterns(outlets[root].len(), *fills).map(formula).collect::<Result<_, _>>()?;
                    Kind::Computed { formulas, fills: *fills }
                }
            };
            let source = |target: Target| match (numbers.get(&target), target) {
                (Some(edge), _) => Source::Edge(*edge),
                (None, Target::Node { node, result }) => {
                    Source::Member { member: members.partition_point(|it| *it < node), result }
                }
                (None, Target::Input(_)) => unreachable!("an input is an exit"),
            };
            let described = members.iter().filter(|_| kind != Kind::Spent);
            let described = described.map(|&member| {
                let way_back = self.way_back(writer.nodes, member, &views);
                members::describe(this, &writer.nodes[member], source, memory, &fragile, way_back)
            });
            let outlet = |&returned: &usize| Outlet {
                returned,
                ty: writer.nodes[root].result(returned).operand.ty.clone(),
                result: self.results.get(&Target::Node { node: root, result: returned }).copied(),
            };
            parts.push(Part {
                members: described.collect::<Result<_, _>>()?,
                outlets: outlets[root].iter().map(outlet).collect(),
                edges: exits.into_iter().map(edge).collect(),
                kind,
            });
        }
        // Eager runs its nodes from the latest to the earliest, and other ranks may still be running eagerly.
        if !writer.communicating.is_sorted_by(|earlier, later| earlier >= later) {
            return unsupported("collectives that the parts of the backward would make in another order");
        }
        parts.reverse();
        let views = views.into_iter().map(|(output, _, target)| (output, edge(target))).collect();
        Ok(Backward { first_node, parts, views })
    }
}

/// Which gradients arrive in each formula of a part. In the first, all do.
fn patterns(outlets: usize, fills: bool) -> impl Iterator<Item = Vec<bool>> {
    let count = if fills || outlets > MOST_OUTLETS_FOR_PATTERNS { 1 } else { (1 << outlets) - 1 };
    (0..count).map(move |absent: usize| {
        (0..outlets).map(|at| at >= MOST_OUTLETS_FOR_PATTERNS || absent >> at & 1 == 0).collect()
    })
}
