//! What an operator's schema and tags say, with corrections where they mislead.

use std::sync::{LazyLock, Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rustc_hash::FxHashMap;
use stoker_ir::graph::Arg;
use stoker_ir::operators::parameters::{RUNNING_MEAN, RUNNING_VAR, TRAINING};
use stoker_ir::operators::{self, Trait};
use stoker_ir::{DType, Operator};

use crate::arguments::{Operand, plain_argument};
use crate::rules::{self, Rule, ViewRule};
use crate::torch::Torch;
use crate::{Failure, Obj};

/// How the recorder treats an operator.
#[derive(Clone, Copy)]
pub enum Kind {
    /// Computes new tensors, writes to its arguments, or both.
    Compute,
    /// Without a rule, the real operator shows the strides.
    View(Option<ViewRule>),
    /// A view of a temporary, which torch treats as a new tensor.
    UnsafeView(ViewRule),
    /// Makes its first argument a view of itself.
    Restride(ViewRule),
    Resize,
    /// A view that eager conjugates or negates lazily, with the operator that does it at once.
    Lazy(Operator),
    Item,
    SameSize,
    /// Loops over lists of tensors.
    Foreach,
    /// Belongs to a library other than ATen.
    Custom,
    Refused,
}

pub struct Parameter {
    pub name: String,
    /// As the schema spells it, such as `Optional[Tensor]`.
    pub ty: String,
    pub default: Option<Arg<Operand>>,
    pub keyword_only: bool,
    pub written: bool,
    pub is_out: bool,
}

impl Parameter {
    pub fn is_tensor(&self) -> bool {
        self.ty == "Tensor" || self.ty == "Optional[Tensor]"
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Returned {
    Tensor,
    List,
    /// The argument at this position, which it has written.
    Argument(usize),
    Other,
}

pub struct Schema {
    pub object: Py<PyAny>,
    pub id: Operator,
    pub parameters: Vec<Parameter>,
    pub returns: Vec<Returned>,
    pub kind: Kind,
    pub rule: Option<Rule>,
    pub is_pointwise: bool,
    pub is_random: bool,
    has_dynamic_sizes: bool,
    /// Its only kernel is made of other operators. It reaches the dispatch mode only where autograd is out of the way.
    pub is_composite: bool,
    /// Whether Python may pass it a number for a tensor.
    pub takes_numbers: bool,
    twin: PyOnceLock<Option<&'static Schema>>,
}

/// Their results or effects are outside the graph's model, though no tag says so.
const REFUSED: &[&str] = &[
    "_pack_padded_sequence",
    "_padded_dense_to_jagged_forward",
    "_print",
    "_fw_primal",
    "_make_dual",
    "_lazy_clone",
    "from_file",
    "record_stream",
    "_pin_memory",
    "set_",
    "slice_inverse",
];

impl Schema {
    /// Operators live as long as torch does, and so do their descriptions.
    pub fn of(object: &Obj<'_>) -> Result<&'static Schema, Failure> {
        static KNOWN: LazyLock<Mutex<FxHashMap<usize, &'static Schema>>> = LazyLock::new(Mutex::default);
        let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(operator) = known().get(&(object.as_ptr() as usize)) {
            return Ok(operator);
        }
        let operator = Box::leak(Box::new(Schema::describe(object)?));
        known().insert(object.as_ptr() as usize, operator);
        Ok(operator)
    }

    pub fn find(py: Python<'_>, id: Operator) -> Result<&'static Schema, Failure> {
        Schema::of(&Torch::get(py)?.operator(py, id)?)
    }

    fn describe(object: &Obj<'_>) -> Result<Schema, Failure> {
        let torch = Torch::get(object.py())?;
        let schema = object.getattr("_schema")?;
        let id = Operator::named(object.str()?.to_str()?);
        let base = id.base();
        let tags = object.getattr("tags")?.try_iter()?.map(|tag| tag?.getattr("name")?.extract());
        let tags: Vec<String> = tags.collect::<PyResult<_>>()?;
        let tagged = |tag: &str| tags.iter().any(|own| own == tag);

        let (mut parameters, mut alias_sets) = (Vec::new(), Vec::new());
        for argument in schema.getattr("arguments")?.try_iter()? {
            let argument = argument?;
            let (ty, written) = (argument.getattr("real_type")?.str()?.to_string(), written_set(&argument)?);
            let has_default = argument.call_method0("has_default_value")?.is_truthy()?;
            parameters.push(Parameter {
                name: argument.getattr("name")?.extract()?,
                default: if has_default { default(torch, &ty, &argument.getattr("default_value")?) } else { None },
                keyword_only: argument.getattr("kwarg_only")?.extract()?,
                written: written.is_some(),
                is_out: argument.getattr("is_out")?.extract()?,
                ty,
            });
            alias_sets.push(written);
        }
        let mut returns = Vec::new();
        for returned in schema.getattr("returns")?.try_iter()? {
            let returned = returned?;
            let written = written_set(&returned)?;
            let argument = alias_sets.iter().position(|set| set.is_some() && *set == written);
            returns.push(match (argument, returned.getattr("real_type")?.str()?.to_str()?) {
                (Some(position), _) => Returned::Argument(position),
                (None, "Tensor" | "Optional[Tensor]") => Returned::Tensor,
                (None, "List[Tensor]") => Returned::List,
                (None, _) => Returned::Other,
            });
        }

        let is_aten = id.is_aten();
        let has_out = parameters.iter().any(|parameter| parameter.is_out);
        let is_pointwise = tagged("pointwise");
        let is_elementwise = is_pointwise && !base.ends_with('_') && id != Operator::Equal;
        let kind = if is_aten { kind(id, object.getattr("is_view")?.is_truthy()?) } else { Kind::Custom };
        let takes_numbers = torch.native.bind(object.py()).call_method1("_should_allow_numbers_as_tensors", (base,))?;
        let native = torch.native.bind(object.py());
        let has_kernel = |key: &str| {
            let answer = object
                .call_method0("name")
                .and_then(|name| native.call_method1("_dispatch_has_kernel_for_dispatch_key", (name, key)));
            answer.is_ok_and(|answer| answer.is_truthy().unwrap_or(false))
        };
        Ok(Schema {
            is_composite: has_kernel("CompositeImplicitAutograd")
                && !["CPU", "CompositeExplicitAutograd"].into_iter().any(has_kernel),
            object: object.clone().unbind(),
            rule: (is_aten && !has_out).then(|| rules::find(id, is_elementwise)).flatten(),
            // Attention is tagged for its dropout, which the CPU's kernel does not have.
            is_random: tagged("nondeterministic_seeded") && !base.ends_with("attention_for_cpu"),
            has_dynamic_sizes: tagged("dynamic_output_shape"),
            takes_numbers: takes_numbers.is_truthy()?,
            twin: PyOnceLock::new(),
            id,
            parameters,
            returns,
            kind,
            is_pointwise,
        })
    }

    pub fn writes(&self) -> bool {
        self.parameters.iter().any(|parameter| parameter.written)
    }

    pub fn is_view(&self) -> bool {
        matches!(self.kind, Kind::View(_) | Kind::UnsafeView(_) | Kind::Restride(_))
    }

    /// Whether it leaves its result in its first argument.
    pub fn is_in_place(&self) -> bool {
        self.returns == [Returned::Argument(0)]
    }

    /// These go by torch's naming, since they must hold for operators that the table lacks too.
    pub fn detaches(&self) -> bool {
        self.id.base().starts_with("detach")
    }

    pub fn adds_to_first(&self) -> bool {
        self.id.base().contains("add")
    }

    pub fn accumulates(&self) -> bool {
        self.id.base().starts_with("cum")
    }

    pub fn is_logical(&self) -> bool {
        self.id.base().starts_with("logical_")
    }

    pub fn position(&self, wanted: operators::Parameter) -> Option<usize> {
        self.parameters.iter().position(|parameter| wanted.is(&parameter.name))
    }

    pub fn sizes_depend_on_data(&self, args: &[Arg<Operand>]) -> bool {
        match self.id {
            // These drivers drop the residuals when the rank is low.
            Operator::LinalgLstsq => {
                matches!(&args[3], Arg::Str(driver) if driver == "gelsd" || driver == "gelss")
            }
            // Its lengths are Python ints.
            Operator::CtcLoss => false,
            _ => self.has_dynamic_sizes,
        }
    }

    /// The arguments that this call writes.
    pub fn mutated(&self, args: &[Arg<Operand>]) -> Vec<usize> {
        let trains = self.id.has(Trait::UpdatesStatistics)
            && self.position(TRAINING).is_some_and(|at| args[at] == Arg::Bool(true));
        let statistics = [RUNNING_MEAN, RUNNING_VAR].map(|parameter| self.position(parameter));
        let is_written =
            |position: usize| self.parameters[position].written || trains && statistics.contains(&Some(position));
        (0..args.len()).filter(|&position| is_written(position) && args[position] != Arg::None).collect()
    }

    /// The operator that returns what this one leaves in `self` or in its `out` arguments.
    pub fn functional_twin(&self, py: Python<'_>) -> Result<Option<&'static Schema>, Failure> {
        self.twin.get_or_try_init(py, || self.find_twin(py)).copied()
    }

    fn find_twin(&self, py: Python<'_>) -> Result<Option<&'static Schema>, Failure> {
        let inputs: Vec<&Parameter> = self.parameters.iter().filter(|parameter| !parameter.is_out).collect();
        let written_inputs = inputs.iter().filter(|parameter| parameter.written).count();
        let base = match self.id.base().strip_suffix('_') {
            Some(base) if written_inputs == 1 && inputs[0].written && inputs[0].ty == "Tensor" => base,
            None if written_inputs == 0 && inputs.len() < self.parameters.len() => self.id.base(),
            _ => return Ok(None),
        };
        // What a random fill draws depends on its target's layout.
        let packet = Torch::get(py)?.operator(py, format_args!("aten.{base}"));
        let Some(packet) = packet.ok().filter(|_| !self.is_random) else { return Ok(None) };
        for overload in packet.call_method0("overloads")?.try_iter()? {
            let twin = Schema::of(&packet.getattr(overload?.extract::<&str>()?)?)?;
            let same_types = twin.parameters.iter().map(|own| &own.ty).eq(inputs.iter().map(|own| &own.ty));
            let is_pure = twin.parameters.iter().all(|own| !own.written) && matches!(twin.kind, Kind::Compute);
            if same_types && is_pure && twin.returns == vec![Returned::Tensor; self.returns.len()] {
                return Ok(Some(twin));
            }
        }
        Ok(None)
    }
}

fn kind(id: Operator, is_view: bool) -> Kind {
    let (base, rule) = (id.base(), rules::find_view(id.shape()));
    match (id, rule) {
        _ if REFUSED.contains(&base) || base.starts_with("_nested_") => Kind::Refused,
        (Operator::LocalScalarDense, _) => Kind::Item,
        (Operator::IsSameSize, _) => Kind::SameSize,
        (Operator::Conj, _) => Kind::Lazy(Operator::ConjPhysical),
        (Operator::NegView, _) => Kind::Lazy(Operator::Neg),
        (Operator::ResizeInPlace | Operator::ResizeAsInPlace, _) => Kind::Resize,
        (Operator::UnsafeView | Operator::UnsafeSplitTensor | Operator::UnsafeSplitWithSizes, Some(rule)) => {
            Kind::UnsafeView(rule)
        }
        (_, Some(rule)) if base.ends_with('_') => Kind::Restride(rule),
        _ if base.starts_with("_foreach_") => Kind::Foreach,
        _ if is_view => Kind::View(rule),
        _ => Kind::Compute,
    }
}

/// The names by which a schema ties a written argument to a result.
fn written_set(argument: &Obj<'_>) -> PyResult<Option<String>> {
    let alias = argument.getattr("alias_info")?;
    if alias.is_none() || !alias.getattr("is_write")?.is_truthy()? {
        return Ok(None);
    }
    Ok(Some(alias.getattr("before_set")?.str()?.to_string()))
}

/// Schemas give enumerations by their number in C++.
fn default(torch: &Torch, ty: &str, value: &Obj<'_>) -> Option<Arg<Operand>> {
    let enumeration = ["ScalarType", "MemoryFormat", "Layout"].into_iter().find(|name| ty.contains(name));
    match (enumeration, value.extract::<i64>()) {
        (Some("ScalarType"), Ok(4)) => Some(Arg::DType(DType::I64)),
        (Some("ScalarType"), Ok(6)) => Some(Arg::DType(DType::F32)),
        (Some("MemoryFormat"), Ok(0)) => Some(Arg::Named("contiguous_format".into())),
        (Some("Layout"), Ok(0)) => Some(Arg::Named("strided".into())),
        (Some(_), Ok(_)) => None,
        _ => plain_argument(torch, value, &mut |_| None),
    }
}
