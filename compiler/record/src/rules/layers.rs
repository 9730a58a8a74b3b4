//! Norms, losses and recurrent layers.

use stoker_ir::{DType, Device, Size, TensorType};

use super::Dtypes::{Ruled, Sampled};
use super::{Call, Table, Types, one, require};
use crate::layout::{self, Format};
use crate::numbers::{eq, ge};

pub const RULES: Table = &[
    ("native_layer_norm", Ruled, layer_norm),
    ("native_layer_norm_backward", Ruled, |call| {
        let input = call.tensor("input")?;
        let parameter = |name| call.tensor(name).map(|ty| layout::contiguous(ty, ty.sizes.clone()));
        Some(masked(
            call,
            [Some(layout::contiguous(input, input.sizes.clone())), parameter("weight"), parameter("bias")],
        ))
    }),
    ("native_group_norm", Ruled, group_norm),
    ("native_batch_norm", Ruled, batch_norm),
    ("native_group_norm_backward native_batch_norm_backward", Ruled, |call| {
        let input = call.tensor("input")?;
        let model = ["weight", "running_mean", "mean", "save_mean"].into_iter().find_map(|name| call.tensor(name))?;
        let parameter = Some(layout::contiguous(model, vec![input.sizes.get(1)?.clone()]));
        Some(masked(call, [Some(call.in_format_of(input, input.sizes.clone())), parameter.clone(), parameter]))
    }),
    ("mkldnn_rnn_layer", Ruled, lstm_layer),
    ("mkldnn_rnn_layer_backward", Ruled, |call| {
        let gradient = |sizes| call.first().map(|input| TensorType::contiguous(DType::F32, input.device, sizes));
        let of = |name| gradient(call.tensor(name)?.sizes.clone());
        let bias = gradient(vec![call.size("hidden_size")? * 4]);
        Some(vec![of("input"), of("weight1"), of("weight2"), bias.clone(), bias, of("hx_"), of("cx_tmp")])
    }),
    ("_ctc_loss.Tensor", Ruled, |call| {
        let input = call.first().filter(|ty| matches!(ty.dtype, DType::F32 | DType::F64))?;
        let [steps, batch, _] = input.sizes.as_slice() else { return None };
        let paths = vec![batch.clone(), steps.clone(), call.symbols.new_late_size().into()];
        Some(vec![Some(layout::contiguous(input, vec![batch.clone()])), Some(layout::contiguous(input, paths))])
    }),
    ("_ctc_loss_backward", Ruled, |call| {
        call.tensor("log_probs").and_then(|ty| one(layout::contiguous(ty, ty.sizes.clone())))
    }),
    ("nll_loss_forward nll_loss2d_forward", Ruled, nll_loss),
    ("nll_loss_backward nll_loss2d_backward", Ruled, |call| {
        call.tensor("self").and_then(|input| one(layout::contiguous(input, input.sizes.clone())))
    }),
    (
        "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits",
        Sampled,
        loss,
    ),
    (
        "mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
         binary_cross_entropy_backward",
        Sampled,
        |call| {
            let input = call.tensor("self")?;
            call.tensors().iter().try_for_each(|ty| call.broadcasts_to(&ty.sizes, &input.sizes))?;
            let follows_input = call.operator.base.starts_with("soft") || call.operator.base.starts_with("binary");
            call.each(if follows_input { call.like(input) } else { layout::contiguous(input, input.sizes.clone()) })
        },
    ),
];

/// The gradients that a backward is asked for.
pub fn masked(call: &Call<'_>, types: [Option<TensorType>; 3]) -> Types {
    types.into_iter().enumerate().map(|(position, ty)| ty.filter(|_| call.wants(position))).collect()
}

/// A norm's statistics, after checking that its parameters have these sizes and a dtype that goes with the input's.
fn statistics(call: &Call<'_>, parameter_sizes: &[Size], sizes: Vec<Size>) -> Option<TensorType> {
    let tensors = call.tensors();
    let (input, parameters) = tensors.split_first()?;
    let is_reduced = matches!(input.dtype, DType::F16 | DType::BF16);
    let dtype = parameters.first().map_or(input.dtype, |ty| ty.dtype);
    require(
        input.dtype.is_float()
            && input.dtype.fits_kernels()
            && (dtype == input.dtype || is_reduced && dtype == DType::F32),
    )?;
    for parameter in parameters {
        require(parameter.dtype == dtype)?;
        call.same(&parameter.sizes, parameter_sizes)?;
    }
    let dtype = if is_reduced && input.device != Device::Cpu { DType::F32 } else { dtype };
    Some(TensorType::contiguous(dtype, input.device, sizes))
}

fn layer_norm(call: &Call<'_>) -> Option<Types> {
    let (input, inner) = (call.first()?, call.sizes("normalized_shape").filter(|sizes| !sizes.is_empty())?);
    let (outer, own_inner) = input.sizes.split_at(input.sizes.len().checked_sub(inner.len())?);
    call.same(own_inner, &inner)?;
    let statistics = Some(statistics(call, &inner, [outer, &vec![Size::ONE; inner.len()]].concat())?);
    Some(vec![Some(layout::contiguous(input, input.sizes.clone())), statistics.clone(), statistics])
}

fn group_norm(call: &Call<'_>) -> Option<Types> {
    let (input, batch, channels, groups) = (call.first()?, call.size("N")?, call.size("C")?, call.int("group")?);
    require(groups > 0)?;
    call.expect(eq(channels.modulo(&groups.into()), 0))?;
    call.expect(eq(&batch * &channels * call.size("HxW")?, input.numel()))?;
    let statistics = Some(statistics(call, &[channels], vec![batch, groups.into()])?);
    Some(vec![Some(call.in_format_of(input, input.sizes.clone())), statistics.clone(), statistics])
}

fn batch_norm(call: &Call<'_>) -> Option<Types> {
    let (input, training) = (call.first()?, call.flag("training"));
    let channels = input.sizes.get(1..2)?;
    call.expect(ge(input.numel(), 1))?;
    require(call.has("running_mean") == call.has("running_var") && (training || call.has("running_mean")))?;
    let sizes = if training || input.device != Device::Cpu { channels.to_vec() } else { vec![Size::ZERO] };
    let statistics = Some(statistics(call, channels, sizes)?);
    // The CPU's fast path asks how its operands are packed, and so the strides of dims of size 1 do not count.
    let is_packed = |ty: &TensorType, format| layout::is_in_format(call.symbols, ty, format);
    let suggested = layout::suggested_format(call.symbols, input);
    let stays_last = input.device == Device::Cpu
        && matches!(input.sizes.len(), 4 | 5)
        && suggested == Format::Contiguous
        && !is_packed(input, Format::Contiguous)
        && is_packed(input, Format::ChannelsLast)
        && call.tensors()[1..].iter().all(|ty| is_packed(ty, Format::Contiguous));
    let result =
        layout::formatted(input, input.sizes.clone(), if stays_last { Format::ChannelsLast } else { suggested });
    Some(vec![Some(result), statistics.clone(), statistics])
}

/// With grad mode on it also returns a workspace for its backward, of a size that oneDNN chooses.
fn lstm_layer(call: &Call<'_>) -> Option<Types> {
    let (input, width) = (call.uniform_floats().and(call.first())?, call.size("hidden_size")?);
    let [steps, batch, features] = input.sizes.as_slice() else { return None };
    call.same(&call.tensor("weight0")?.sizes, &[&width * 4, features.clone()])?;
    let state = layout::contiguous(input, vec![batch.clone(), width.clone()]);
    ["hx_", "cx_"].into_iter().try_for_each(|name| call.same(&call.tensor(name)?.sizes, &state.sizes))?;
    let output = layout::contiguous(input, vec![steps.clone(), batch.clone(), width]);
    let workspace = || TensorType::contiguous(DType::U8, input.device, vec![call.symbols.new_late_size().into()]);
    Some(vec![Some(output), Some(state.clone()), Some(state), call.grad_enabled.then(workspace)])
}

fn nll_loss(call: &Call<'_>) -> Option<Types> {
    let (input, target) = (call.first()?, call.tensor("target")?);
    require(input.dtype.is_float() && input.dtype.fits_kernels() && target.dtype == DType::I64)?;
    let mut others = input.sizes.clone();
    let classes = match (call.operator.base.as_str(), others.len()) {
        ("nll_loss_forward", 1) => others.remove(0),
        ("nll_loss_forward", 2) | ("nll_loss2d_forward", 4) => others.remove(1),
        _ => return None,
    };
    call.same(&others, &target.sizes)?;
    if let Some(weight) = call.tensor("weight") {
        require(weight.dtype == input.dtype)?;
        call.same(&weight.sizes, &[classes])?;
    }
    let sizes = if call.int("reduction")? == 0 { others } else { Vec::new() };
    Some(vec![Some(layout::contiguous(input, sizes)), Some(layout::contiguous(input, Vec::new()))])
}

fn loss(call: &Call<'_>) -> Option<Types> {
    let (input, target) = (call.first()?, call.tensor("target")?);
    let sizes = match call.operator.base.as_str() {
        "mse_loss" | "smooth_l1_loss" => call.broadcast(&input.sizes, &target.sizes)?,
        _ => call.same(&input.sizes, &target.sizes).map(|()| input.sizes.clone())?,
    };
    call.tensors().iter().try_for_each(|ty| call.broadcasts_to(&ty.sizes, &sizes))?;
    call.each(match (call.int("reduction")?, call.operator.base.as_str()) {
        (0, "mse_loss" | "smooth_l1_loss") => layout::elementwise(call.symbols, sizes, &[input, target], false),
        (0, "binary_cross_entropy_with_logits") => layout::elementwise(call.symbols, sizes, &[target], true),
        (0, _) => call.like(input),
        _ => layout::contiguous(input, Vec::new()),
    })
}
