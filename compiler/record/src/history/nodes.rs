//! Autograd's graph behind some stand-ins, read into plain data.

use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::origins::{self, Maker, Origin, Use, uses};
use crate::schema::Kind;
use crate::session::Session;
use crate::{Failure, Obj, TensorId, unsupported};

/// Where a gradient goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// By position among the segment's inputs.
    Input(usize),
    /// By position among the nodes, and among the tensors that its call returned.
    Node { node: usize, result: usize },
}

pub struct Node<'py> {
    pub object: Obj<'py>,
    pub origin: Origin,
    /// That call's position among the segment's.
    pub call: usize,
    /// As [`origins::Made::results`].
    pub results: Vec<(usize, usize)>,
    /// For each gradient that it gives: where that goes, and for which of [`Node::operands`].
    pub edges: Vec<Option<(Target, usize)>>,
    /// The stand-ins that it saved, and whether it saved anything at all.
    pub saved: Vec<TensorId>,
    pub holds: bool,
    pub is_spent: bool,
}

impl Node<'_> {
    /// The base that it wrote to through a view, and then its tensor arguments.
    pub fn operands(&self) -> Vec<&Use> {
        self.origin.base.iter().chain(uses(&self.origin.args)).collect()
    }

    /// Whether it does not show what it saved, which is then found as its formula reads it.
    pub fn hides_saved(&self) -> bool {
        self.origin.base.is_some()
            || matches!(self.origin.maker, Maker::Operator(it) if matches!(it.kind, Kind::Foreach))
    }

    pub fn is_on_subclass(&self) -> bool {
        matches!(self.origin.maker, Maker::OnSubclass | Maker::SubclassFunction)
    }

    pub fn targets(&self) -> impl Iterator<Item = Target> {
        self.edges.iter().flatten().map(|(target, _)| *target)
    }

    /// The tensor that has this node for its history, by position.
    pub fn result(&self, position: usize) -> &Use {
        self.origin.base.as_ref().unwrap_or_else(|| uses(&self.origin.returns)[position])
    }
}

/// A node, and autograd's number for one of its tensors.
type RawEdge<'py> = (Obj<'py>, usize);

fn next_of<'py>(node: &Obj<'py>) -> PyResult<Vec<RawEdge<'py>>> {
    node.getattr(intern!(node.py(), "next_functions"))?.extract()
}

/// Each node that can be reached from these, with its edges. `is_end` ones are listed but not followed.
fn reach<'py>(
    from: impl IntoIterator<Item = Obj<'py>>,
    is_end: impl Fn(&Obj<'py>) -> bool,
) -> PyResult<Vec<(Obj<'py>, Vec<RawEdge<'py>>)>> {
    let (mut waiting, mut seen, mut found) = (Vec::from_iter(from), FxHashSet::default(), Vec::new());
    while let Some(node) = waiting.pop() {
        if !node.is_none() && seen.insert(node.as_ptr()) {
            let next = if is_end(&node) { Vec::new() } else { next_of(&node)? };
            waiting.extend(next.iter().map(|(node, _)| node.clone()));
            found.push((node, next));
        }
    }
    Ok(found)
}

fn leaf_of<'py>(node: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
    node.getattr_opt(intern!(node.py(), "variable"))
}

/// The leaves to which these nodes lead.
pub fn leaves<'py>(histories: Vec<Obj<'py>>) -> PyResult<Vec<Obj<'py>>> {
    let ends = reach(histories, |_| false)?.into_iter().filter(|(_, next)| next.is_empty());
    ends.filter_map(|(node, _)| leaf_of(&node).transpose()).collect()
}

pub struct Nodes<'py> {
    /// Each comes after those that it leads to.
    pub list: Vec<Node<'py>>,
    /// By address.
    numbers: FxHashMap<usize, usize>,
    inputs: FxHashMap<usize, usize>,
}

impl<'py> Nodes<'py> {
    /// All that these `grad_fn`s lead to in the current segment.
    pub fn behind(this: &Bound<'py, Session>, histories: &[Obj<'py>]) -> Result<Nodes<'py>, Failure> {
        let (py, session) = (this.py(), this.get());
        origins::settle(session, py)?;
        let mut nodes = Nodes { list: Vec::new(), numbers: FxHashMap::default(), inputs: FxHashMap::default() };
        let tape = session.tape();
        let draft = &tape.drafts[tape.segment];
        let with_history = draft.inputs.iter().enumerate().filter(|(_, input)| !input.history.is_none(py));
        nodes.inputs.extend(with_history.map(|(position, input)| (input.history.as_ptr() as usize, position)));
        let reached = reach(histories.iter().cloned(), |node| nodes.inputs.contains_key(&(node.as_ptr() as usize)))?;
        let mut inner = Vec::new();
        for (node, next) in &reached {
            let address = node.as_ptr() as usize;
            if let Some(made) = draft.origins.nodes.get(&address).filter(|_| !nodes.inputs.contains_key(&address)) {
                inner.push((made, node, next));
            } else if let Some(leaf) = leaf_of(node)? {
                let Some(position) = tape.find(&leaf).and_then(|id| tape.position_of_input(id)) else {
                    return unsupported("a tensor that starts or stops requiring grad inside the graph");
                };
                nodes.inputs.insert(address, position);
            } else if !nodes.inputs.contains_key(&address) {
                return unsupported(format!("a history with a {} in it", node.get_type().name()?));
            }
        }
        inner.sort_by_key(|(made, ..)| made.origin);
        for (made, object, next) in inner {
            let mut node = Node {
                object: object.clone(),
                origin: draft.origins.calls[made.origin].clone(),
                call: made.origin,
                results: made.results.clone(),
                edges: Vec::new(),
                saved: Vec::new(),
                holds: false,
                is_spent: false,
            };
            let targets = next.iter().map(|edge| nodes.target(edge)).collect::<Result<Vec<_>, _>>()?;
            let memory = |target: Target| match target {
                Target::Input(position) => draft.inputs[position].storage,
                Target::Node { node, result } => tape.window(nodes.list[node].result(result).window).storage,
            };
            node.edges = pair_edges(&node, &targets, |target, own| memory(target) == tape.window(own.window).storage)?;
            nodes.numbers.insert(object.as_ptr() as usize, nodes.list.len());
            nodes.list.push(node);
        }
        let is_differentiated = draft.is_differentiated;
        drop(tape);
        let mut names = SavedNames::default();
        nodes.list.iter_mut().try_for_each(|node| names.read_saved(this, node, is_differentiated))?;
        Ok(nodes)
    }

    fn target(&self, (node, number): &RawEdge<'py>) -> Result<Option<Target>, Failure> {
        let address = node.as_ptr() as usize;
        if node.is_none() || self.inputs.contains_key(&address) {
            return Ok(self.inputs.get(&address).copied().map(Target::Input));
        }
        let in_list = |node: &usize| {
            let (_, result) = self.list[*node].results.iter().find(|(own, _)| own == number)?;
            Some(Target::Node { node: *node, result: *result })
        };
        self.numbers
            .get(&address)
            .and_then(in_list)
            .map(Some)
            .ok_or_else(|| Failure::Unsupported(format!("a history in which a {} is out of order", node.get_type())))
    }

    /// Where the gradient of a tensor with this `grad_fn` goes, if that is one of the nodes.
    pub fn target_of(&self, tensor: &Obj<'py>, history: &Obj<'py>) -> Result<Option<Target>, Failure> {
        self.target(&(history.clone(), tensor.getattr(intern!(tensor.py(), "output_nr"))?.extract()?))
    }
}

/// Edges are in the order of the arguments, but an argument that requires grad may have no derivative, and so no edge.
fn pair_edges(
    node: &Node<'_>,
    targets: &[Option<Target>],
    shares_memory: impl Fn(Target, &Use) -> bool,
) -> Result<Vec<Option<(Target, usize)>>, Failure> {
    let operands = node.operands();
    // A written view has no edge of its own: its base has.
    let has_edge = |at: &usize| operands[*at].is_tracked && (node.origin.base.is_none() || *at != 1);
    let tracked: Vec<usize> = (0..operands.len()).filter(has_edge).collect();
    let all_have_edges = tracked.len() == targets.iter().flatten().count();
    let mut left = tracked.into_iter();
    let pair = |target: Target| match left.find(|at| all_have_edges || shares_memory(target, operands[*at])) {
        Some(operand) => Ok((target, operand)),
        None => unsupported(format!("a {} whose edges do not fit its operands", node.object.get_type())),
    };
    let mut pair = pair;
    targets.iter().map(|target| target.map(&mut pair).transpose()).collect()
}

/// The attributes under which each class of node shows what it saved.
#[derive(Default)]
struct SavedNames(FxHashMap<usize, Vec<String>>);

impl SavedNames {
    fn read_saved<'py>(
        &mut self,
        this: &Bound<'py, Session>,
        node: &mut Node<'py>,
        may_be_spent: bool,
    ) -> Result<(), Failure> {
        let (py, object) = (this.py(), &node.object);
        let names = self.0.entry(object.get_type_ptr() as usize).or_insert_with(|| {
            let names: Vec<String> = object.dir().and_then(|names| names.extract()).unwrap_or_default();
            names.into_iter().filter(|name| name.starts_with("_raw_saved_")).collect()
        });
        // The node of a write to a view holds that of the operator.
        node.holds = node.origin.base.is_some();
        for name in names.iter().map(String::as_str) {
            let shown = match node.origin.maker {
                Maker::Function(_) | Maker::SubclassFunction => "saved_tensors",
                Maker::Operator(_) | Maker::OnSubclass => &name["_raw".len()..],
            };
            // It also raises if what was saved has been written since.
            let says_freed = |error: PyErr| error.to_string().contains("a second time");
            if may_be_spent && Session::record(this, || Ok(object.getattr(shown).is_err_and(says_freed)))? {
                node.is_spent = true;
                return Ok(());
            }
            let raw = object.getattr(name)?;
            for saved in raw.extract::<Vec<Obj<'py>>>().unwrap_or_else(|_| vec![raw]) {
                let tensor = if saved.is_none() { saved } else { saved.getattr(intern!(py, "data"))? };
                node.holds |= !tensor.is_none();
                node.saved.extend(this.get().tape().find(&tensor));
            }
        }
        Ok(())
    }
}
