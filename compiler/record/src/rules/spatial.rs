//! Convolution, pooling and resampling.

use stoker_ir::{DType, Device, Size, TensorType};

use super::Dtypes::Ruled;
use super::indexing::as_indices;
use super::layers::masked;
use super::{Call, Table, Types, one, require};
use crate::layout::{self, Format};
use crate::numbers::{eq, ge};

pub const RULES: Table = &[
    ("convolution", Ruled, convolution),
    ("convolution_backward", Ruled, convolution_backward),
    ("im2col", Ruled, patches),
    ("grid_sampler_2d grid_sampler_3d", Ruled, |call| {
        let (input, grid) = (call.uniform_floats().and(call.first())?, call.tensor("grid")?);
        let (([batch, channels], spatial), dims) = (input.sizes.split_first_chunk()?, spatial_dims(call)?);
        require(spatial.len() == dims && grid.sizes.len() == dims + 2 && input.dtype.bytes() >= 4)?;
        require(dims == 2 || call.int("interpolation_mode")? != 2)?;
        call.same(&[grid.sizes[0].clone(), grid.sizes[dims + 1].clone()], &[batch.clone(), Size::Const(dims as i64)])?;
        spatial.iter().try_for_each(|size| call.expect(ge(size, 1)))?;
        one(layout::contiguous(input, [&[batch.clone(), channels.clone()], &grid.sizes[1..=dims]].concat()))
    }),
    ("grid_sampler_2d_backward grid_sampler_3d_backward", Ruled, |call| {
        let like = |name| call.tensor(name).map(|ty| layout::contiguous(ty, ty.sizes.clone()));
        Some(vec![like("input").filter(|_| call.wants(0)), like("grid")])
    }),
    ("max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d", Ruled, pool),
    (
        "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d upsample_nearest1d
         upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d upsample_linear1d
         upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d",
        Ruled,
        resample,
    ),
    (
        "max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward avg_pool3d_backward
         _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward adaptive_max_pool2d_backward
         adaptive_max_pool3d_backward",
        Ruled,
        |call| {
            let input = call.tensor("self")?;
            let leading = input.sizes.len().checked_sub(spatial_dims(call)?)?;
            one(if leading == 2 {
                call.in_format_of(input, input.sizes.clone())
            } else {
                layout::contiguous(input, input.sizes.clone())
            })
        },
    ),
    (
        "upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward upsample_linear1d_backward
         _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward upsample_bilinear2d_backward
         upsample_trilinear3d_backward",
        Ruled,
        |call| one(call.in_format_of(call.first()?, call.lengths("input_size")?)),
    ),
    ("upsample_bicubic2d_backward", Ruled, |call| one(layout::contiguous(call.first()?, call.lengths("input_size")?))),
];

/// The digit in the operator's name.
pub fn spatial_dims(call: &Call<'_>) -> Option<usize> {
    call.operator.base.chars().find_map(|letter| letter.to_digit(10)).map(|digit| digit as usize)
}

/// One int for each dim, none below `least`.
fn per_dim(call: &Call<'_>, name: &str, dims: usize, least: i64) -> Option<Vec<i64>> {
    let ints = call.ints(name).filter(|ints| ints.iter().all(|int| *int >= least))?;
    match ints.len() {
        1 => Some(vec![ints[0]; dims]),
        count => (count == dims).then_some(ints),
    }
}

fn convolution_format(call: &Call<'_>) -> Option<Format> {
    let (input, weight) = (call.tensor("input")?, call.tensor("weight")?);
    let looks_last = |ty: &TensorType| layout::suggests(call.symbols, ty, Format::ChannelsLast);
    let is_last = if weight.sizes.len() == 3 {
        // Eager makes the input contiguous, which leaves the strides of dims of size 1, and runs it as an image of one row.
        let as_image = |ty: &TensorType| {
            let mut image = ty.clone();
            image.sizes.insert(2, Size::ONE);
            image.strides.insert(2, &ty.sizes[2] * &ty.strides[2]);
            image
        };
        let keeps_strides = || layout::is_in_format(call.symbols, input, Format::Contiguous);
        looks_last(&as_image(weight)) || looks_last(&as_image(input)) && keeps_strides()
    } else {
        let can_be_last = weight.sizes.len() == 4 || input.device != Device::Cpu || goes_to_onednn(call)?;
        // Eager converts both operands and then looks again. A copy of single elements looks contiguous.
        let converted = |ty: &TensorType| layout::formatted(ty, ty.sizes.clone(), Format::ChannelsLast);
        let stays_last = |ty: &TensorType| match layout::is_in_format(call.symbols, ty, Format::ChannelsLast) {
            true => looks_last(ty),
            false => looks_last(&converted(ty)),
        };
        let has_plain_weight = weight.sizes.len() == 4
            && input.device == Device::Cpu
            && weight.sizes[1..].iter().all(|size| *size == Size::ONE);
        can_be_last
            && (looks_last(input) || looks_last(weight))
            && (!has_plain_weight || stays_last(input) || stays_last(weight))
    };
    Some(if is_last { Format::ChannelsLast } else { Format::Contiguous })
}

/// Small convolutions and those in float64 go to torch's own code, which has no channels-last form for volumes.
fn goes_to_onednn(call: &Call<'_>) -> Option<bool> {
    /// Eager counts the first four dims only.
    const LARGEST_SMALL_INPUT: i64 = 20480;
    let (input, window) = (call.tensor("input")?, call.symbols.hints(call.tensor("weight")?.sizes.last_chunk::<2>()?));
    let is_large = call.int("groups")? > 1
        || window.iter().all(|size| *size > 3)
        || call.symbols.hint(&input.sizes[0]) > 1
        || call.symbols.hints(&input.sizes).iter().take(4).product::<i64>() > LARGEST_SMALL_INPUT;
    Some(input.dtype != DType::F64 && (is_large || input.dtype != DType::F32))
}

fn convolution(call: &Call<'_>) -> Option<Types> {
    call.uniform_floats()?;
    let (input, weight, transposed) = (call.tensor("input")?, call.tensor("weight")?, call.flag("transposed"));
    require((3..=5).contains(&input.sizes.len()) && weight.sizes.len() == input.sizes.len())?;
    input.sizes.iter().chain(&weight.sizes).try_for_each(|size| call.expect(ge(size, 1)))?;
    let (dims, groups) = (input.sizes.len() - 2, call.int("groups").filter(|groups| *groups > 0)?);
    let (stride, dilation) = (per_dim(call, "stride", dims, 1)?, per_dim(call, "dilation", dims, 1)?);
    let (padding, extra) = (per_dim(call, "padding", dims, 0)?, per_dim(call, "output_padding", dims, 0)?);
    let (whole, grouped) = (weight.sizes[0].clone(), &weight.sizes[1] * groups);
    call.expect(eq(whole.modulo(&groups.into()), 0))?;
    let (taken, made) = if transposed { (whole, grouped) } else { (grouped, whole) };
    call.expect(eq(&input.sizes[1], taken))?;
    call.tensor("bias").map_or(Some(()), |bias| call.same(&bias.sizes, std::slice::from_ref(&made)))?;
    let mut sizes = vec![input.sizes[0].clone(), made];
    for dim in 0..dims {
        let (size, reach) = (&input.sizes[dim + 2], (&weight.sizes[dim + 2] - 1) * dilation[dim] + 1);
        require(extra[dim] < stride[dim].max(dilation[dim]))?;
        sizes.push(if transposed {
            (size - 1) * stride[dim] - 2 * padding[dim] + reach + extra[dim]
        } else {
            (size + 2 * padding[dim] - reach).floor_div(&stride[dim].into()) + 1
        });
        call.expect(ge(&sizes[dim + 2], 1))?;
    }
    one(layout::formatted(input, sizes, convolution_format(call)?))
}

fn convolution_backward(call: &Call<'_>) -> Option<Types> {
    let (gradient, format) = (call.first()?, convolution_format(call)?);
    let like = |name| call.tensor(name).map(|ty| layout::formatted(ty, ty.sizes.clone(), format));
    let bias = layout::contiguous(gradient, vec![gradient.sizes.get(1)?.clone()]);
    Some(masked(call, [like("input"), like("weight"), Some(bias)]))
}

/// `F.unfold`.
fn patches(call: &Call<'_>) -> Option<Types> {
    let input = call.uniform_floats().and(call.first())?;
    let (batch, [channels, height, width]) = input.sizes.split_last_chunk().filter(|(batch, _)| batch.len() <= 1)?;
    let (kernel, dilation) = (per_dim(call, "kernel_size", 2, 1)?, per_dim(call, "dilation", 2, 1)?);
    let (padding, stride) = (per_dim(call, "padding", 2, 0)?, per_dim(call, "stride", 2, 1)?);
    call.expect(ge(input.numel(), 1))?;
    let mut count = Size::ONE;
    for (dim, size) in [height, width].into_iter().enumerate() {
        let room = size + 2 * padding[dim] - dilation[dim] * (kernel[dim] - 1) - 1;
        call.expect(ge(&room, 0))?;
        count = count * (room.floor_div(&stride[dim].into()) + 1);
    }
    one(layout::contiguous(input, [batch, &[channels * (kernel[0] * kernel[1]), count]].concat()))
}

/// The input of a pooling, and how many of its dims come before the spatial ones.
fn pooled_input<'a>(call: &Call<'a>) -> Option<(&'a TensorType, usize)> {
    let input = call.uniform_floats().and(call.first())?;
    input.sizes.iter().try_for_each(|size| call.expect(ge(size, 1)))?;
    let leading = input.sizes.len().checked_sub(spatial_dims(call)?).filter(|leading| (1..=2).contains(leading))?;
    Some((input, leading))
}

fn pooled(call: &Call<'_>, input: &TensorType, leading: usize, spatial: Vec<Size>) -> Option<Types> {
    let sizes = [&input.sizes[..leading], &spatial].concat();
    let output = if leading == 2 { call.in_format_of(input, sizes) } else { layout::contiguous(input, sizes) };
    Some([Some(output.clone()), Some(as_indices(output))].into_iter().take(call.operator.returns.len()).collect())
}

fn pool(call: &Call<'_>) -> Option<Types> {
    let (input, leading) = pooled_input(call)?;
    let dims = input.sizes.len() - leading;
    let (kernel, padding) = (per_dim(call, "kernel_size", dims, 1)?, per_dim(call, "padding", dims, 0)?);
    let stride = if call.sizes("stride")?.is_empty() { kernel.clone() } else { per_dim(call, "stride", dims, 1)? };
    let dilation = if call.has("dilation") { per_dim(call, "dilation", dims, 1)? } else { vec![1; dims] };
    require(call.size("divisor_override") != Some(Size::ZERO))?;
    let is_average_3d = call.operator.base == "avg_pool3d";
    require(!is_average_3d || input.dtype.bytes() >= 4)?;
    let mut spatial = Vec::new();
    for (dim, size) in input.sizes[leading..].iter().enumerate() {
        require(padding[dim] <= kernel[dim] / 2)?;
        call.expect(ge(size, if is_average_3d { kernel[dim] } else { 1 }))?;
        let (room, step) = (size + 2 * padding[dim] - dilation[dim] * (kernel[dim] - 1) - 1, Size::Const(stride[dim]));
        let mut last = if call.flag("ceil_mode") { room.ceil_div(&step) } else { room.floor_div(&step) };
        // The last window must start inside the input or its leading padding.
        let may_overshoot = padding[dim] + stride[dim] > dilation[dim] * (kernel[dim] - 1) + 1;
        if call.flag("ceil_mode") && may_overshoot && call.symbols.decide(&ge(&last * &step, size + padding[dim]))? {
            last = last - 1;
        }
        call.expect(ge(&last, 0))?;
        spatial.push(last + 1);
    }
    pooled(call, input, leading, spatial)
}

fn resample(call: &Call<'_>) -> Option<Types> {
    let ((input, leading), spatial) = (pooled_input(call)?, call.sizes("output_size")?);
    require(leading + spatial.len() == input.sizes.len() && (leading == 2 || call.operator.base.contains("pool")))?;
    spatial.iter().try_for_each(|size| call.expect(ge(size, 1)))?;
    pooled(call, input, leading, spatial)
}
