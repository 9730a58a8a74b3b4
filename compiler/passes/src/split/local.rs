//! Copies some nodes of a joint graph into a graph of their own, so that lowering them costs what they do.

use rustc_hash::FxHashMap;
use stoker_ir::graph::{Graph, Node, Value};
use stoker_ir::program::{Program, Step};
use stoker_ir::{DType, Device, TensorType};

use super::layouts::clone;

pub struct Local {
    /// Its inputs are the saved values, then the tangents.
    pub graph: Graph,
    pub outputs: Vec<Option<Value>>,
    /// By value, what the joint graph calls it.
    names: Vec<Option<Value>>,
}

impl Local {
    /// Each saved value comes with the type in which it is stored. An absent tangent keeps its place.
    pub fn new(
        joint: &Graph,
        saved: &[(Value, &TensorType)],
        tangents: &[Option<Value>],
        nodes: &[&Node],
        outputs: &[Option<Value>],
    ) -> Local {
        let mut local = Local { graph: Graph::default(), outputs: Vec::new(), names: Vec::new() };
        let mut known = FxHashMap::default();
        for &(value, stored) in saved {
            let mut own = local.add_input(stored, Some(value));
            if stored != joint.ty(value) {
                let traced = local.add(joint.ty(value), Some(value));
                local.graph.nodes.push(clone(std::mem::replace(&mut own, traced), traced));
            }
            known.insert(value, own);
        }
        let unused = TensorType::contiguous(DType::Bool, Device::Cpu, Vec::new());
        for &tangent in tangents {
            let own = local.add_input(tangent.map_or(&unused, |value| joint.ty(value)), tangent);
            known.extend(tangent.map(|value| (value, own)));
        }
        for node in nodes {
            let args = node.args.iter().map(|arg| arg.map_tensors(&mut |value| known[value])).collect();
            // A node that runs again for one of its results must not replace another that was saved.
            let mut define = |value: Value| {
                let own = local.add(joint.ty(value), Some(value));
                known.entry(value).or_insert(own);
                own
            };
            let results = node.results.iter().map(|result| result.map(&mut define)).collect();
            local.graph.nodes.push(Node { op: node.op.clone(), args, results });
        }
        local.outputs = outputs.iter().map(|output| output.map(|value| known[&value])).collect();
        local
    }

    fn add(&mut self, ty: &TensorType, name: Option<Value>) -> Value {
        self.names.push(name);
        self.graph.add_value(ty.clone())
    }

    fn add_input(&mut self, ty: &TensorType, name: Option<Value>) -> Value {
        let input = self.add(ty, name);
        self.graph.inputs.push(input);
        input
    }

    /// With the outputs as its results.
    pub fn into_graph(self) -> Graph {
        let results: Vec<Value> = self.outputs.into_iter().flatten().collect();
        let nodes = super::live_nodes(&self.graph.nodes, results.iter().copied(), self.graph.types.len(), false);
        Graph { results, nodes, ..self.graph }
    }

    /// Makes the steps name the joint graph's values, by which `explain` finds their source lines.
    pub fn rename_in(&self, program: &mut Program) {
        let name = |value: &Value| self.names.get(value.index()).copied().flatten();
        program.made_for.iter_mut().for_each(|value| *value = value.as_ref().and_then(name));
        for step in &mut program.steps {
            if let Step::Kernel(launch) = step {
                launch.values = launch.values.iter().filter_map(name).collect();
            }
        }
    }
}
