//! What an operator's schema and tags say, with corrections where they mislead.

use std::sync::{LazyLock, Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rustc_hash::FxHashMap;
use stoker_ir::DType;
use stoker_ir::graph::Arg;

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
    Lazy(&'static str),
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

pub struct Operator {
    pub object: Py<PyAny>,
    /// As `aten.add.Tensor`.
    pub name: String,
    /// As `add`.
    pub base: String,
    pub parameters: Vec<Parameter>,
    pub returns: Vec<Returned>,
    pub kind: Kind,
    pub rule: Option<Rule>,
    pub is_pointwise: bool,
    pub is_random: bool,
    has_dynamic_sizes: bool,
    /// Whether Python may pass it a number for a tensor.
    pub takes_numbers: bool,
    twin: PyOnceLock<Option<&'static Operator>>,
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

impl Operator {
    /// Operators live as long as torch does, and so do their descriptions.
    pub fn of(object: &Obj<'_>) -> Result<&'static Operator, Failure> {
        static KNOWN: LazyLock<Mutex<FxHashMap<usize, &'static Operator>>> = LazyLock::new(Mutex::default);
        let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(operator) = known().get(&(object.as_ptr() as usize)) {
            return Ok(operator);
        }
        let operator = Box::leak(Box::new(Operator::describe(object)?));
        known().insert(object.as_ptr() as usize, operator);
        Ok(operator)
    }

    pub fn named(py: Python<'_>, name: &str) -> Result<&'static Operator, Failure> {
        Operator::of(&Torch::get(py)?.operator(py, name)?)
    }

    fn describe(object: &Obj<'_>) -> Result<Operator, Failure> {
        let torch = Torch::get(object.py())?;
        let schema = object.getattr("_schema")?;
        let name = object.str()?.to_string();
        let mut parts = name.split('.');
        let (library, base) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default().to_owned());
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

        let is_aten = library == "aten";
        let has_out = parameters.iter().any(|parameter| parameter.is_out);
        let is_pointwise = tagged("pointwise");
        let kind = if is_aten { kind(&name, &base, object.getattr("is_view")?.is_truthy()?) } else { Kind::Custom };
        let takes_numbers =
            torch.native.bind(object.py()).call_method1("_should_allow_numbers_as_tensors", (&base,))?;
        Ok(Operator {
            object: object.clone().unbind(),
            rule: (is_aten && !has_out).then(|| rules::find(&name, &base, is_pointwise)).flatten(),
            // Attention is tagged for its dropout, which the CPU's kernel does not have.
            is_random: tagged("nondeterministic_seeded") && !base.ends_with("attention_for_cpu"),
            has_dynamic_sizes: tagged("dynamic_output_shape"),
            takes_numbers: takes_numbers.is_truthy()?,
            twin: PyOnceLock::new(),
            name,
            base,
            parameters,
            returns,
            kind,
            is_pointwise,
        })
    }

    pub fn is_view(&self) -> bool {
        matches!(self.kind, Kind::View(_) | Kind::UnsafeView(_) | Kind::Restride(_))
    }

    /// Whether it leaves its result in its first argument.
    pub fn is_in_place(&self) -> bool {
        self.returns == [Returned::Argument(0)]
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.parameters.iter().position(|parameter| parameter.name == name)
    }

    pub fn sizes_depend_on_data(&self, args: &[Arg<Operand>]) -> bool {
        match self.name.as_str() {
            // These drivers drop the residuals when the rank is low.
            "aten.linalg_lstsq.default" => {
                matches!(&args[3], Arg::Str(driver) if driver == "gelsd" || driver == "gelss")
            }
            // Its lengths are Python ints.
            "aten._ctc_loss.default" => false,
            _ => self.has_dynamic_sizes,
        }
    }

    /// The arguments that this call writes.
    pub fn mutated(&self, args: &[Arg<Operand>]) -> Vec<usize> {
        // Their schemas hide that they update the running statistics.
        let trains = matches!(self.name.as_str(), "aten.native_batch_norm.default" | "aten.cudnn_batch_norm.default")
            && args[5] == Arg::Bool(true);
        let is_written = |position: usize| self.parameters[position].written || trains && matches!(position, 3 | 4);
        (0..args.len()).filter(|&position| is_written(position) && args[position] != Arg::None).collect()
    }

    /// The operator that returns what this one leaves in `self` or in its `out` arguments.
    pub fn functional_twin(&self, py: Python<'_>) -> Result<Option<&'static Operator>, Failure> {
        self.twin.get_or_try_init(py, || self.find_twin(py)).copied()
    }

    fn find_twin(&self, py: Python<'_>) -> Result<Option<&'static Operator>, Failure> {
        let inputs: Vec<&Parameter> = self.parameters.iter().filter(|parameter| !parameter.is_out).collect();
        let written_inputs = inputs.iter().filter(|parameter| parameter.written).count();
        let base = match self.base.strip_suffix('_') {
            Some(base) if written_inputs == 1 && inputs[0].written && inputs[0].ty == "Tensor" => base,
            None if written_inputs == 0 && inputs.len() < self.parameters.len() => &self.base,
            _ => return Ok(None),
        };
        // What a random fill draws depends on its target's layout.
        let packet = Torch::get(py)?.operator(py, &format!("aten.{base}"));
        let Some(packet) = packet.ok().filter(|_| !self.is_random) else { return Ok(None) };
        for overload in packet.call_method0("overloads")?.try_iter()? {
            let twin = Operator::of(&packet.getattr(overload?.extract::<&str>()?)?)?;
            let same_types = twin.parameters.iter().map(|own| &own.ty).eq(inputs.iter().map(|own| &own.ty));
            let is_pure = twin.parameters.iter().all(|own| !own.written) && matches!(twin.kind, Kind::Compute);
            if same_types && is_pure && twin.returns == vec![Returned::Tensor; self.returns.len()] {
                return Ok(Some(twin));
            }
        }
        Ok(None)
    }
}

fn kind(name: &str, base: &str, is_view: bool) -> Kind {
    let view = |base: &str| rules::find_view(if name == "aten.view.dtype" { "view_dtype" } else { base });
    let or_refused = |kind: fn(ViewRule) -> Kind, base| view(base).map_or(Kind::Refused, kind);
    match base {
        _ if REFUSED.contains(&base) || base.starts_with("_nested_") => Kind::Refused,
        "_local_scalar_dense" => Kind::Item,
        "is_same_size" => Kind::SameSize,
        "_conj" => Kind::Lazy("aten._conj_physical.default"),
        "_neg_view" => Kind::Lazy("aten.neg.default"),
        "resize_" | "resize_as_" => Kind::Resize,
        "as_strided_" | "squeeze_" | "unsqueeze_" | "t_" | "transpose_" | "detach_" => {
            or_refused(Kind::Restride, base.trim_end_matches('_'))
        }
        "_unsafe_view" | "unsafe_split" | "unsafe_split_with_sizes" if !name.ends_with("out") => {
            or_refused(Kind::UnsafeView, base.trim_start_matches('_').trim_start_matches("unsafe_"))
        }
        _ if base.starts_with("_foreach_") => Kind::Foreach,
        _ if is_view => Kind::View(view(base)),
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
