//! What autograd's own graph says of the stand-ins' histories.
//!
//! The recorded operators cannot tell: a formula may give zeros without looking at the gradient that set it off.

use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::Obj;

/// Some `grad_fn`s, and all the nodes that they lead to.
#[derive(Default)]
pub struct Histories<'py> {
    /// A node keeps its Python object, and so its address, only while that is held.
    nodes: Vec<Obj<'py>>,
    by_address: FxHashMap<usize, usize>,
    roots: Vec<Option<usize>>,
    edges: Vec<Vec<usize>>,
    /// By node, the leaf whose gradient it takes.
    ends: Vec<Option<Obj<'py>>>,
}

impl<'py> Histories<'py> {
    pub fn of(histories: &[Obj<'py>]) -> PyResult<Self> {
        let mut known = Histories::default();
        known.roots = histories.iter().map(|node| known.number(node.clone())).collect();
        while let Some(node) = known.nodes.get(known.edges.len()).cloned() {
            let mut next = Vec::new();
            for edge in node.getattr(intern!(node.py(), "next_functions"))?.try_iter()? {
                next.extend(known.number(edge?.get_item(0)?));
            }
            known.ends.push(if next.is_empty() { node.getattr_opt(intern!(node.py(), "variable"))? } else { None });
            known.edges.push(next);
        }
        Ok(known)
    }

    fn number(&mut self, node: Obj<'py>) -> Option<usize> {
        (!node.is_none()).then(|| {
            *self.by_address.entry(node.as_ptr() as usize).or_insert_with(|| {
                self.nodes.push(node);
                self.nodes.len() - 1
            })
        })
    }

    pub fn leaves(&self) -> impl Iterator<Item = &Obj<'py>> {
        self.ends.iter().flatten()
    }

    /// Shows each root, by position, the nodes that it leads to, until `visit` says that it has seen enough.
    fn walk(&self, mut visit: impl FnMut(usize, usize) -> bool) {
        let mut last_visitor = vec![None; self.nodes.len()];
        for (position, root) in self.roots.iter().enumerate() {
            let mut waiting = Vec::from_iter(*root);
            while let Some(node) = waiting.pop() {
                if last_visitor[node].replace(position) != Some(position) {
                    if visit(position, node) {
                        break;
                    }
                    waiting.extend(&self.edges[node]);
                }
            }
        }
    }

    /// For each leaf, the positions of the roots that lead to it.
    pub fn sources(&self, leaves: &[Option<Obj<'py>>]) -> Vec<Vec<usize>> {
        let inputs: FxHashMap<_, usize> =
            leaves.iter().enumerate().filter_map(|(input, leaf)| Some((leaf.as_ref()?.as_ptr(), input))).collect();
        let mut sources = vec![Vec::new(); leaves.len()];
        self.walk(|root, node| {
            if let Some(input) = self.ends[node].as_ref().and_then(|leaf| inputs.get(&leaf.as_ptr())) {
                sources[*input].push(root);
            }
            false
        });
        sources
    }

    /// For each root, whether it leads to a saved tensor that has been freed or overwritten.
    pub fn spent(&self) -> Vec<bool> {
        let lacks_saved = |node: &Obj<'py>| {
            let names: Vec<String> = node.dir().and_then(|names| names.extract()).unwrap_or_default();
            names.iter().any(|name| name.starts_with("_saved_") && node.getattr(name.as_str()).is_err())
        };
        let (mut by_node, mut by_root) = (vec![None; self.nodes.len()], vec![false; self.roots.len()]);
        self.walk(|root, node| {
            by_root[root] = *by_node[node].get_or_insert_with(|| lacks_saved(&self.nodes[node]));
            by_root[root]
        });
        by_root
    }
}
