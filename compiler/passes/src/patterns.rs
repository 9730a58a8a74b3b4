//! Guesses which of a graph's results will get gradients, so that those backwards are built ahead.

use rustc_hash::FxHashSet;
use stoker_ir::Size;
use stoker_ir::graph::{Backward, Base, Graph, Output, Value};
use stoker_ir::plan::Capture;
use stoker_ir::script::Action;

/// The results of one of a plan's graphs to which its later graphs give a gradient.
pub fn handed_on(capture: &Capture, graph: usize) -> Vec<usize> {
    let mut runs = capture.script.actions.iter().filter_map(|action| match action {
        Action::Graph { graph, inputs, outputs, .. } => Some((*graph, inputs, outputs)),
        _ => None,
    });
    let Some((.., outputs)) = runs.find(|(own, ..)| *own == graph) else { return Vec::new() };
    let mut differentiated = FxHashSet::default();
    for (later, inputs, _) in runs {
        let gradients = capture.graphs[later].backward.iter().flat_map(|backward| &backward.gradients);
        differentiated.extend(inputs.iter().zip(gradients).filter_map(|(var, gradient)| gradient.map(|_| *var)));
    }
    let result = |(var, output): (_, &Output)| match output {
        Output::Is(Base::Result(result)) | Output::Alias { base: Base::Result(result), tracked: true, .. } => {
            differentiated.contains(var).then_some(*result)
        }
        Output::Is(Base::Input(_)) | Output::Alias { .. } => None,
    };
    outputs.iter().zip(&capture.graphs[graph].outputs).filter_map(result).collect()
}

/// All gradients arrive; or only those of scalars, as when a model returns its loss beside its logits; or only
/// those of the results that are `handed_on`, as when a layer also fills a cache.
pub fn likely(graph: &Graph, backward: &Backward, handed_on: &[usize]) -> Vec<Vec<bool>> {
    let of = |arrives: &dyn Fn(usize, Value) -> bool| {
        let tangents = backward.tangents.iter().enumerate();
        tangents.map(|(result, tangent)| tangent.is_some_and(|value| arrives(result, value))).collect::<Vec<_>>()
    };
    let mut patterns = vec![of(&|_, _| true)];
    for pattern in [of(&|_, value| graph.ty(value).numel() == Size::ONE), of(&|result, _| handed_on.contains(&result))]
    {
        if pattern.contains(&true) && !patterns.contains(&pattern) {
            patterns.push(pattern);
        }
    }
    patterns
}
