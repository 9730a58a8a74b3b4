//! Which results' gradients reach which inputs, read from autograd's own graph.
//!
//! The recorded operators cannot tell: a formula may give zeros without looking at the gradient that set it off.

use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::Obj;

#[derive(Default)]
struct Histories<'py> {
    /// A node keeps its Python object, and so its address, only while that is held.
    nodes: Vec<Obj<'py>>,
    by_address: FxHashMap<usize, usize>,
}

impl<'py> Histories<'py> {
    fn number(&mut self, node: Obj<'py>) -> usize {
        *self.by_address.entry(node.as_ptr() as usize).or_insert_with(|| {
            self.nodes.push(node);
            self.nodes.len() - 1
        })
    }
}

/// For each leaf, the positions of the `grad_fn`s that lead to it.
pub fn sources<'py>(histories: &[Obj<'py>], leaves: &[Option<Obj<'py>>]) -> PyResult<Vec<Vec<usize>>> {
    let inputs: FxHashMap<_, usize> =
        leaves.iter().enumerate().filter_map(|(input, leaf)| Some((leaf.as_ref()?.as_ptr(), input))).collect();
    let mut known = Histories::default();
    let roots: Vec<_> = histories.iter().map(|node| (!node.is_none()).then(|| known.number(node.clone()))).collect();
    let (mut edges, mut ends) = (Vec::new(), Vec::new());
    while let Some(node) = known.nodes.get(edges.len()).cloned() {
        let mut next = Vec::new();
        for edge in node.getattr(intern!(node.py(), "next_functions"))?.try_iter()? {
            next.extend(Some(edge?.get_item(0)?).filter(|node| !node.is_none()).map(|node| known.number(node)));
        }
        let leaf = if next.is_empty() { node.getattr_opt(intern!(node.py(), "variable"))? } else { None };
        ends.push(leaf.and_then(|leaf| inputs.get(&leaf.as_ptr()).copied()));
        edges.push(next);
    }

    let (mut sources, mut last_visitor) = (vec![Vec::new(); leaves.len()], vec![None; edges.len()]);
    for (result, root) in roots.into_iter().enumerate() {
        let mut waiting = Vec::from_iter(root);
        while let Some(node) = waiting.pop() {
            if last_visitor[node].replace(result) != Some(result) {
                ends[node].into_iter().for_each(|input| sources[input].push(result));
                waiting.extend(&edges[node]);
            }
        }
    }
    Ok(sources)
}
