//! Reads graphs from their text form, with any names for values.

use std::collections::HashMap;

use stoker_ir::graph::{Arg, Aten, Base, Effect, Graph, Node, Op, Value, View, Write};
use stoker_ir::history::{Backward, Callee, Edge, Formula, Kind, Member, Outlet, Part, Slot};
use stoker_ir::{DType, Device, Size, Sym, TensorType};

/// Splits at the commas that are outside brackets.
fn items(text: &str) -> Vec<&str> {
    let mut depth = 0;
    let is_divider = |mark: char| {
        depth += i32::from("[{(".contains(mark)) - i32::from("]})".contains(mark));
        mark == ',' && depth == 0
    };
    text.split(is_divider).map(str::trim).filter(|item| !item.is_empty()).collect()
}

fn size(text: &str) -> Option<Size> {
    let factor = |text: &str| match text.strip_prefix('s') {
        Some(number) => Some(Size::from(Sym(number.parse().ok()?))),
        None => Some(Size::Const(text.parse().ok()?)),
    };
    text.split('*').try_fold(Size::ONE, |product, text| Some(product * factor(text)?))
}

fn sizes(text: &str) -> Vec<Size> {
    items(text).into_iter().map(|item| size(item).expect("a size")).collect()
}

fn dtype(text: &str) -> Option<DType> {
    DType::ALL.iter().copied().find(|dtype| dtype.name() == text)
}

fn tensor_type(text: &str) -> TensorType {
    let (name, rest) = text.split_once('[').expect("sizes");
    let (listed, rest) = rest.split_once(']').expect("the end of the sizes");
    let device = if rest.ends_with("on cuda:0") { Device::Cuda(0) } else { Device::Cpu };
    let ty = TensorType::contiguous(dtype(name).expect("a type"), device, sizes(listed));
    match rest.strip_prefix('{').and_then(|rest| rest.split_once('}')) {
        Some((strides, _)) => TensorType { strides: sizes(strides), ..ty },
        None => ty,
    }
}

fn view(text: &str) -> Option<View> {
    let (name, listed) = text.trim_end_matches(']').split_once('[').unwrap_or((text, ""));
    let numbers = || sizes(listed);
    let dim = |size: &Size| size.as_const().expect("a dim") as usize;
    Some(match name {
        "reshape" => View::Reshape,
        "expand" => View::Expand,
        "permute" => View::Permute(numbers().iter().map(dim).collect()),
        "slice" => View::Slice { dim: dim(&numbers()[0]), start: numbers()[1].clone(), step: numbers()[2].clone() },
        "select" => View::Select { dim: dim(&numbers()[0]), index: numbers()[1].clone() },
        _ => return None,
    })
}

fn op(text: &str) -> Op {
    if let Some(path) = text.strip_prefix("update[").and_then(|text| text.strip_suffix(']')) {
        let step = |step: &str| step.split_once(": ").and_then(|(how, ty)| Some((view(how)?, tensor_type(ty))));
        return Op::Update(items(path).into_iter().map(|text| step(text).expect("a view and its type")).collect());
    }
    let effects = [("random ", Effect::Random), ("checks ", Effect::Checks), ("opaque ", Effect::Opaque)];
    let effect = effects.iter().find(|(word, _)| text.starts_with(word)).map_or(Effect::Pure, |found| found.1);
    let mutated = if text.contains("writes[0] ") { vec![0] } else { Vec::new() };
    let operator = stoker_ir::Operator::named(text.rsplit(' ').next().expect("a name"));
    view(text).map_or(Op::Aten(Aten { operator, mutated, effect, binds: Vec::new() }), Op::View)
}

#[derive(Default)]
struct Reader {
    graph: Graph,
    values: HashMap<String, Value>,
    formula: Option<Formula>,
}

impl Reader {
    fn declare(&mut self, text: &str) -> Vec<Option<Value>> {
        let declare = |item: &str| {
            let (name, ty) = item.split_once(": ")?;
            let value = self.graph.add_value(tensor_type(ty));
            self.values.insert(name.into(), value);
            Some(value)
        };
        items(text).into_iter().map(declare).collect()
    }

    fn named(&self, text: &str) -> Vec<Option<Value>> {
        items(text).into_iter().map(|name| (name != "_").then(|| self.values[name])).collect()
    }

    fn arg(&self, text: &str) -> Arg<Value> {
        if let Some(inner) = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) {
            return Arg::List(items(inner).into_iter().map(|item| self.arg(item)).collect());
        }
        let known = self.values.get(text).copied().map(Arg::Tensor).or(size(text).map(Arg::Int));
        let known = known.or(text.parse().ok().map(Arg::Bool)).or(dtype(text).map(Arg::DType));
        let known = known.or(text.parse::<f64>().ok().map(|value| Arg::Real(value.into())));
        known.unwrap_or_else(|| if text == "None" { Arg::None } else { panic!("{text} is not an argument") })
    }

    /// One part, whose one member has saved all that the backward reads. `gradients` goes by input.
    fn add_history(&mut self, gradients: &[Option<Value>]) {
        let (graph, mut formula) = (&mut self.graph, self.formula.take().expect("tangents come first"));
        let first_node = formula.nodes.start;
        (formula.nodes.end, formula.gradients) = (graph.nodes.len(), gradients.to_vec());
        let (forward, backward) = graph.nodes.split_at(first_node);
        let maker = |value: Value| forward.iter().find(|node| node.results.contains(&Some(value)));
        let viewed =
            |value: &Value| maker(*value).filter(|node| matches!(node.op, Op::View(_))).map(|it| it.operands()[0]);
        let is_forward = |value: &Value| graph.inputs.contains(value) || maker(*value).is_some();
        let read: Vec<Value> = backward.iter().flat_map(Node::operands).filter(is_forward).collect();
        let is_read =
            |wanted: Value| read.iter().any(|value| std::iter::successors(Some(*value), viewed).any(|it| it == wanted));
        let inputs = (0..graph.inputs.len()).filter(|at| is_read(graph.inputs[*at])).map(Base::Input);
        let results = (0..graph.results.len()).filter(|at| is_read(graph.results[*at])).map(Base::Result);
        let slot = |value: &Value| {
            Arg::Tensor(Slot {
                ty: graph.ty(*value).clone(),
                source: None,
                saved: Some(*value),
                watch: None,
                is_view: false,
            })
        };
        let member = Member {
            checkpoint: None,
            callee: Callee::Function(0),
            args: read.iter().map(slot).collect(),
            returns: Vec::new(),
            holds: true,
            watches: inputs.chain(results).collect(),
            peeks: Vec::new(),
        };
        let outlet = |result: usize| Outlet {
            returned: result,
            ty: graph.ty(graph.results[result]).clone(),
            result: Some(result),
        };
        let part = Part {
            members: vec![member],
            outlets: (0..graph.results.len()).map(outlet).collect(),
            edges: (0..graph.inputs.len()).map(Edge::Input).collect(),
            kind: Kind::Computed { formulas: vec![formula], fills: true },
        };
        graph.backward = Some(Backward { first_node, parts: vec![part], views: Vec::new() });
    }

    fn line(&mut self, line: &str) {
        match line.split_once(' ').unwrap_or((line, "")) {
            ("input", rest) => {
                let inputs = self.declare(rest);
                self.graph.inputs.extend(inputs.into_iter().flatten());
            }
            ("results", rest) => self.graph.results = self.named(rest).into_iter().flatten().collect(),
            ("write", rest) => {
                let (input, name) = rest.split_once(", ").expect("an input and a value");
                self.graph.writes.push(Write::Direct {
                    input: input.parse().unwrap(),
                    value: self.values[name],
                    counted: true,
                });
            }
            ("tangents", rest) => {
                let (first_node, tangents) = (self.graph.nodes.len(), self.declare(rest));
                let formula =
                    Formula { tangents, nodes: first_node..first_node, gradients: Vec::new(), idle: Vec::new() };
                self.formula = Some(formula);
            }
            ("gradients", rest) => self.add_history(&self.named(rest)),
            _ => {
                let (results, call) = line.split_once(" = ").expect("a node");
                let (name, args) = call.trim_end_matches(')').split_once('(').expect("arguments");
                let args = items(args).into_iter().map(|arg| self.arg(arg)).collect();
                let results = self.declare(results);
                self.graph.nodes.push(Node { op: op(name), args, results });
            }
        }
    }
}

pub fn graph(text: &str) -> Graph {
    let mut reader = Reader::default();
    text.lines().map(str::trim).filter(|line| !line.is_empty()).for_each(|line| reader.line(line));
    reader.graph
}
