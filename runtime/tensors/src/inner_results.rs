//! Results that other results were computed from, as hidden states are beside a loss.
//!
//! All are outputs of one autograd node, so the gradient that passes between them never shows. Whoever looks is told.

use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;
use stoker_ir::graph::Graph;
use stoker_torch::Obj;

use crate::node::autograd;

/// Those of `candidates` that one of `later` was computed from. All are positions among the graph's results.
pub(crate) fn feeding(graph: &Graph, candidates: &[usize], later: &[usize]) -> Vec<usize> {
    let (mut is_wanted, mut feeds) = (vec![false; graph.types.len()], vec![false; graph.types.len()]);
    later.iter().for_each(|result| is_wanted[graph.results[*result].index()] = true);
    for node in graph.nodes.iter().rev() {
        if node.results.iter().flatten().any(|value| is_wanted[value.index()] || feeds[value.index()]) {
            node.operands().into_iter().for_each(|operand| feeds[operand.index()] = true);
        }
    }
    candidates.iter().copied().filter(|result| feeds[graph.results[*result].index()]).collect()
}

/// The inner results of one call, for as long as the user holds them.
#[derive(Default)]
pub(crate) struct InnerResults(Vec<(usize, Py<PyWeakrefReference>)>);

impl InnerResults {
    pub fn of(positions: &[usize], results: &[Obj<'_>]) -> PyResult<Self> {
        let refer = |&position: &usize| Ok((position, PyWeakrefReference::new(&results[position])?.unbind()));
        positions.iter().map(refer).collect::<PyResult<_>>().map(Self)
    }

    /// `tangents` goes by the graph's results.
    pub fn warn_if_watched(&self, py: Python<'_>, graph: &Graph, tangents: &[Option<Obj<'_>>]) -> PyResult<()> {
        let mut watched = Vec::new();
        for (position, reference) in &self.0 {
            if let Some(result) = reference.bind(py).upgrade()
                && autograd(py)?.is_watched.call1(py, (result,))?.is_truthy(py)?
            {
                watched.push(*position);
            }
        }
        let arrived = || (0..tangents.len()).filter(|result| tangents[*result].is_some()).collect::<Vec<_>>();
        if !watched.is_empty() && !feeding(graph, &watched, &arrived()).is_empty() {
            autograd(py)?.warn_of_hidden_gradient.call0(py)?;
        }
        Ok(())
    }
}
