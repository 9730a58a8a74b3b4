//! Tells which of a graph's inputs are weights.

use rustc_hash::FxHashSet;
use stoker_ir::guard::{Access, Literal, Path};
use stoker_ir::plan::Capture;
use stoker_ir::script::{Action, Make};

/// The positions of the inputs that were found among some module's parameters or buffers.
pub fn weights_of(capture: &Capture, graph: usize) -> Vec<usize> {
    let access = |path: &Path| &capture.guards.paths[path.index()];
    let is_weight = |path: &Path| {
        let Access::Key(table, _) = access(path) else { return false };
        matches!(access(table), Access::Key(_, Literal::Str(name)) if name == "_parameters" || name == "_buffers")
    };
    let mut weights = FxHashSet::default();
    for action in &capture.script.actions {
        match action {
            Action::Let(var, Make::Found(path)) if is_weight(path) => _ = weights.insert(*var),
            Action::Graph { graph: own, inputs, .. } if *own == graph => {
                return (0..inputs.len()).filter(|position| weights.contains(&inputs[*position])).collect();
            }
            _ => {}
        }
    }
    Vec::new()
}
