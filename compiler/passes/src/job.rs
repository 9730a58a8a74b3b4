//! The lowering of a whole capture, as plain data that a worker can be sent.

use bincode::{Decode, Encode};
use stoker_ir::Bindings;
use stoker_ir::graph::Graph;
use stoker_ir::plan::Capture;
use stoker_ir::program::Lowered;

use crate::freeze::{lower_frozen, weights_of};
use crate::{Backend, Error, Options, Processor};

/// Two programs with the same version give a job the same result.
pub const VERSION: &str = env!("SOURCE_HASH");

#[derive(Clone, Encode, Decode)]
pub struct Job {
    /// Each with the positions of the inputs that are frozen.
    graphs: Vec<(Graph, Vec<usize>)>,
    hints: Bindings,
    kernels: bool,
    /// Whether its programs are to be recorded as CUDA graphs, which hold no step on the host.
    is_replayed: bool,
    /// That of the machine which will run the plan.
    processor: Processor,
}

impl Job {
    pub fn fused(capture: &Capture, freezing: bool, processor: Processor) -> Job {
        let frozen = |position| if freezing { weights_of(capture, position) } else { Vec::new() };
        let graphs = capture.graphs.iter().enumerate().map(|(position, graph)| (graph.clone(), frozen(position)));
        Job { graphs: graphs.collect(), hints: capture.hints.clone(), kernels: true, is_replayed: false, processor }
    }

    pub fn replayed(self, is_replayed: bool) -> Job {
        Job { is_replayed, ..self }
    }

    /// Every step will be a call to ATen.
    pub fn on_aten(capture: &Capture) -> Job {
        Job { kernels: false, ..Job::fused(capture, false, Processor::default()) }
    }

    pub fn graphs(&self) -> usize {
        self.graphs.len()
    }

    pub fn run(&self) -> Result<Vec<Lowered>, Error> {
        let lower = |(graph, weights): &(Graph, Vec<usize>)| {
            let mut backend = Backend::of(graph.device(), self.processor);
            backend.draws_dropout &= !self.is_replayed;
            let options = Options { kernels: self.kernels, backend };
            lower_frozen(graph, weights, &self.hints, &options)
        };
        self.graphs.iter().map(lower).collect()
    }
}
