//! A row has our name for an operator, torch's name, its arguments, its [`Shape`] and its [`Trait`]s. Rows are grouped
//! by their [`Lowering`]. `tests/test_operator_table.py` checks them against torch's schemas.

use super::{Declaration, Lowering, Parameter, Trait, declare_operators, declare_parameters, declare_shapes};

declare_operators! {
    Arithmetic {
        Abs "abs" (SELF) Pointwise;
        AddScalar "add.Scalar" (SELF OTHER ALPHA) Pointwise;
        AddTensor "add.Tensor" (SELF OTHER ALPHA) Pointwise;
        Addcdiv "addcdiv" (SELF TENSOR1 TENSOR2 VALUE) Pointwise;
        Addcmul "addcmul" (SELF TENSOR1 TENSOR2 VALUE) Pointwise;
        BitwiseAndScalar "bitwise_and.Scalar" (SELF OTHER) Pointwise;
        BitwiseAndTensor "bitwise_and.Tensor" (SELF OTHER) Pointwise;
        BitwiseNot "bitwise_not" (SELF) Pointwise;
        BitwiseOrScalar "bitwise_or.Scalar" (SELF OTHER) Pointwise;
        BitwiseOrTensor "bitwise_or.Tensor" (SELF OTHER) Pointwise;
        BitwiseXorScalar "bitwise_xor.Scalar" (SELF OTHER) Pointwise;
        BitwiseXorTensor "bitwise_xor.Tensor" (SELF OTHER) Pointwise;
        Ceil "ceil" (SELF) Pointwise;
        Clamp "clamp" (SELF MIN MAX) Pointwise;
        ClampMax "clamp_max" (SELF MAX) Pointwise;
        ClampMaxTensor "clamp_max.Tensor" (SELF MAX) Pointwise;
        ClampMin "clamp_min" (SELF MIN) Pointwise;
        ClampMinTensor "clamp_min.Tensor" (SELF MIN) Pointwise;
        ClampTensor "clamp.Tensor" (SELF MIN MAX) Pointwise;
        Cos "cos" (SELF) Pointwise;
        DivScalar "div.Scalar" (SELF OTHER) Pointwise;
        DivScalarMode "div.Scalar_mode" (SELF OTHER ROUNDING_MODE) Pointwise [Divides];
        DivTensor "div.Tensor" (SELF OTHER) Pointwise;
        DivTensorMode "div.Tensor_mode" (SELF OTHER ROUNDING_MODE) Pointwise [Divides];
        DropoutBackward "native_dropout_backward" (GRAD_OUTPUT MASK SCALE) Pointwise;
        EqScalar "eq.Scalar" (SELF OTHER) Pointwise;
        EqTensor "eq.Tensor" (SELF OTHER) Pointwise;
        Erf "erf" (SELF) Pointwise;
        Exp "exp" (SELF) Pointwise;
        Expm1 "expm1" (SELF) Pointwise;
        Floor "floor" (SELF) Pointwise;
        FloorDivide "floor_divide" (SELF OTHER) Pointwise [Divides];
        FloorDivideScalar "floor_divide.Scalar" (SELF OTHER) Pointwise [Divides];
        FmodScalar "fmod.Scalar" (SELF OTHER) Pointwise [Divides];
        FmodTensor "fmod.Tensor" (SELF OTHER) Pointwise [Divides];
        Frac "frac" (SELF) Pointwise;
        GeScalar "ge.Scalar" (SELF OTHER) Pointwise;
        GeTensor "ge.Tensor" (SELF OTHER) Pointwise;
        GtScalar "gt.Scalar" (SELF OTHER) Pointwise;
        GtTensor "gt.Tensor" (SELF OTHER) Pointwise;
        Isinf "isinf" (SELF) Pointwise;
        Isnan "isnan" (SELF) Pointwise;
        Isneginf "isneginf" (SELF) Pointwise;
        Isposinf "isposinf" (SELF) Pointwise;
        LeScalar "le.Scalar" (SELF OTHER) Pointwise;
        LeTensor "le.Tensor" (SELF OTHER) Pointwise;
        LerpScalar "lerp.Scalar" (SELF END WEIGHT) Pointwise;
        LerpTensor "lerp.Tensor" (SELF END WEIGHT) Pointwise;
        Log "log" (SELF) Pointwise;
        Log1p "log1p" (SELF) Pointwise;
        LogicalAnd "logical_and" (SELF OTHER) Pointwise;
        LogicalNot "logical_not" (SELF) Pointwise;
        LogicalOr "logical_or" (SELF OTHER) Pointwise;
        LogicalXor "logical_xor" (SELF OTHER) Pointwise;
        LtScalar "lt.Scalar" (SELF OTHER) Pointwise;
        LtTensor "lt.Tensor" (SELF OTHER) Pointwise;
        MaskedFillScalar "masked_fill.Scalar" (SELF MASK VALUE) MaskedFill [Fills];
        MaskedFillTensor "masked_fill.Tensor" (SELF MASK VALUE) MaskedFill [Fills];
        Maximum "maximum" (SELF OTHER) Pointwise;
        Minimum "minimum" (SELF OTHER) Pointwise;
        MulScalar "mul.Scalar" (SELF OTHER) Pointwise;
        MulTensor "mul.Tensor" (SELF OTHER) Pointwise;
        NeScalar "ne.Scalar" (SELF OTHER) Pointwise;
        NeTensor "ne.Tensor" (SELF OTHER) Pointwise;
        Neg "neg" (SELF) Pointwise;
        PowScalar "pow.Scalar" (SELF EXPONENT) ContiguousFirst;
        PowTensorScalar "pow.Tensor_Scalar" (SELF EXPONENT) Power;
        PowTensorTensor "pow.Tensor_Tensor" (SELF EXPONENT) Pointwise;
        Reciprocal "reciprocal" (SELF) Pointwise;
        RemainderScalar "remainder.Scalar" (SELF OTHER) Pointwise [Divides];
        RemainderScalarTensor "remainder.Scalar_Tensor" (SELF OTHER) Pointwise [Divides];
        RemainderTensor "remainder.Tensor" (SELF OTHER) Pointwise [Divides];
        Round "round" (SELF) Pointwise;
        Rsqrt "rsqrt" (SELF) Pointwise;
        RsubScalar "rsub.Scalar" (SELF OTHER ALPHA) Pointwise;
        RsubTensor "rsub.Tensor" (SELF OTHER ALPHA) Pointwise;
        Sgn "sgn" (SELF) Pointwise;
        Sign "sign" (SELF) Pointwise;
        Sin "sin" (SELF) Pointwise;
        Sqrt "sqrt" (SELF) Pointwise;
        SubScalar "sub.Scalar" (SELF OTHER ALPHA) Pointwise;
        SubTensor "sub.Tensor" (SELF OTHER ALPHA) Pointwise;
        Tanh "tanh" (SELF) Pointwise;
        Tril "tril" (SELF DIAGONAL) ContiguousFirst;
        Triu "triu" (SELF DIAGONAL) ContiguousFirst;
        Trunc "trunc" (SELF) Pointwise;
        Where "where.self" (CONDITION SELF OTHER) Pointwise;
        XlogyScalarOther "xlogy.Scalar_Other" (SELF OTHER) Pointwise;
        XlogyScalarSelf "xlogy.Scalar_Self" (SELF OTHER) Pointwise;
        XlogyTensor "xlogy.Tensor" (SELF OTHER) Pointwise;
    }
    Activation {
        Elu "elu" (SELF ALPHA SCALE INPUT_SCALE) Pointwise;
        EluBackward "elu_backward" (GRAD_OUTPUT ALPHA SCALE INPUT_SCALE IS_RESULT SELF_OR_RESULT) Pointwise;
        Gelu "gelu" (SELF APPROXIMATE) Pointwise;
        GeluBackward "gelu_backward" (GRAD_OUTPUT SELF APPROXIMATE) Pointwise;
        Glu "glu" (SELF DIM) Glu;
        Hardsigmoid "hardsigmoid" (SELF) Pointwise;
        HardsigmoidBackward "hardsigmoid_backward" (GRAD_OUTPUT SELF) Pointwise;
        Hardswish "hardswish" (SELF) Pointwise;
        HardswishBackward "hardswish_backward" (GRAD_OUTPUT SELF) Pointwise;
        Hardtanh "hardtanh" (SELF MIN_VAL MAX_VAL) LikeFirst;
        HardtanhBackward "hardtanh_backward" (GRAD_OUTPUT SELF MIN_VAL MAX_VAL) Pointwise;
        LeakyRelu "leaky_relu" (SELF NEGATIVE_SLOPE) Pointwise;
        LeakyReluBackward "leaky_relu_backward" (GRAD_OUTPUT SELF NEGATIVE_SLOPE SELF_IS_RESULT) Pointwise;
        Mish "mish" (SELF) Pointwise;
        MishBackward "mish_backward" (GRAD_OUTPUT SELF) Pointwise;
        PreluKernel "_prelu_kernel" (SELF WEIGHT) Pointwise;
        PreluKernelBackward "_prelu_kernel_backward" (GRAD_OUTPUT SELF WEIGHT) Pointwise;
        Relu "relu" (SELF) Pointwise;
        Sigmoid "sigmoid" (SELF) Pointwise;
        SigmoidBackward "sigmoid_backward" (GRAD_OUTPUT OUTPUT) Pointwise;
        Silu "silu" (SELF) Pointwise;
        SiluBackward "silu_backward" (GRAD_OUTPUT SELF) Pointwise;
        Softplus "softplus" (SELF BETA THRESHOLD) Pointwise;
        SoftplusBackward "softplus_backward" (GRAD_OUTPUT SELF BETA THRESHOLD) Pointwise;
        TanhBackward "tanh_backward" (GRAD_OUTPUT OUTPUT) Pointwise;
        Threshold "threshold" (SELF THRESHOLD VALUE) Pointwise;
        ThresholdBackward "threshold_backward" (GRAD_OUTPUT SELF THRESHOLD) ThresholdBackward;
    }
    Reduction {
        All "all" (SELF) Reduction;
        AllDim "all.dim" (SELF DIM KEEPDIM) Reduction;
        AllDims "all.dims" (SELF DIM KEEPDIM) Reduction;
        Amax "amax" (SELF DIM KEEPDIM) Extreme;
        Amin "amin" (SELF DIM KEEPDIM) Extreme;
        Any "any" (SELF) Reduction;
        AnyDim "any.dim" (SELF DIM KEEPDIM) Reduction;
        AnyDims "any.dims" (SELF DIM KEEPDIM) Reduction;
        Argmax "argmax" (SELF DIM KEEPDIM) Extreme;
        Argmin "argmin" (SELF DIM KEEPDIM) Extreme;
        LinalgVectorNorm "linalg_vector_norm" (SELF ORD DIM KEEPDIM DTYPE) Norm;
        Logsumexp "logsumexp" (SELF DIM KEEPDIM) Reduction;
        Max "max" (SELF) Extreme;
        MaxDim "max.dim" (SELF DIM KEEPDIM) Extreme;
        Mean "mean" (SELF DTYPE) Reduction;
        MeanDim "mean.dim" (SELF DIM KEEPDIM DTYPE) Reduction;
        Min "min" (SELF) Extreme;
        MinDim "min.dim" (SELF DIM KEEPDIM) Extreme;
        Prod "prod" (SELF DTYPE) Reduction;
        ProdDimInt "prod.dim_int" (SELF DIM KEEPDIM DTYPE) Reduction;
        Std "std.correction" (SELF DIM CORRECTION KEEPDIM) Variance;
        StdMean "std_mean.correction" (SELF DIM CORRECTION KEEPDIM) Variance;
        Sum "sum" (SELF DTYPE) Reduction;
        SumDims "sum.dim_IntList" (SELF DIM KEEPDIM DTYPE) Reduction;
        Var "var.correction" (SELF DIM CORRECTION KEEPDIM) Variance;
        VarMean "var_mean.correction" (SELF DIM CORRECTION KEEPDIM) Variance;
    }
    Norm {
        BatchNorm "native_batch_norm" (INPUT WEIGHT BIAS RUNNING_MEAN RUNNING_VAR TRAINING MOMENTUM EPS) BatchNorm
            [UpdatesStatistics];
        BatchNormBackward "native_batch_norm_backward" (GRAD_OUT INPUT WEIGHT RUNNING_MEAN RUNNING_VAR SAVE_MEAN
            SAVE_INVSTD TRAIN EPS OUTPUT_MASK) ChannelNormBackward;
        BatchNormEvaluating "_native_batch_norm_legit_no_training" (INPUT WEIGHT BIAS RUNNING_MEAN RUNNING_VAR MOMENTUM
            EPS) Tried;
        BatchNormLegit "_native_batch_norm_legit" (INPUT WEIGHT BIAS RUNNING_MEAN RUNNING_VAR TRAINING MOMENTUM EPS)
            Tried [UpdatesStatistics];
        GroupNorm "native_group_norm" (INPUT WEIGHT BIAS N C HXW GROUP EPS) GroupNorm;
        GroupNormBackward "native_group_norm_backward" (GRAD_OUT INPUT MEAN RSTD WEIGHT N C HXW GROUP OUTPUT_MASK)
            ChannelNormBackward;
        LayerNorm "native_layer_norm" (INPUT NORMALIZED_SHAPE WEIGHT BIAS EPS) LayerNorm;
        LayerNormBackward "native_layer_norm_backward" (GRAD_OUT INPUT NORMALIZED_SHAPE MEAN RSTD WEIGHT BIAS
            OUTPUT_MASK) LayerNormBackward;
        LogSoftmax "_log_softmax" (SELF DIM HALF_TO_FLOAT) ContiguousFirst;
        LogSoftmaxBackwardData "_log_softmax_backward_data" (GRAD_OUTPUT OUTPUT DIM INPUT_DTYPE) SoftmaxBackward;
        RmsNorm "_fused_rms_norm" (INPUT NORMALIZED_SHAPE WEIGHT EPS) RmsNorm;
        RmsNormBackward "_fused_rms_norm_backward" (GRAD_OUT INPUT NORMALIZED_SHAPE RSTD WEIGHT OUTPUT_MASK)
            RmsNormBackward;
        SafeSoftmax "_safe_softmax" (SELF DIM DTYPE) ContiguousFirst;
        Softmax "_softmax" (SELF DIM HALF_TO_FLOAT) ContiguousFirst;
        SoftmaxBackwardData "_softmax_backward_data" (GRAD_OUTPUT OUTPUT DIM INPUT_DTYPE) SoftmaxBackward;
    }
    Loss {
        BinaryCrossEntropyWithLogits "binary_cross_entropy_with_logits" (SELF TARGET WEIGHT POS_WEIGHT REDUCTION) Loss;
        HuberLoss "huber_loss" (SELF TARGET REDUCTION DELTA) Loss;
        HuberLossBackward "huber_loss_backward" (GRAD_OUTPUT SELF TARGET REDUCTION DELTA) LossBackward;
        MseLoss "mse_loss" (SELF TARGET REDUCTION) Loss;
        MseLossBackward "mse_loss_backward" (GRAD_OUTPUT SELF TARGET REDUCTION) LossBackward;
        NllLoss2dBackward "nll_loss2d_backward" (GRAD_OUTPUT SELF TARGET WEIGHT REDUCTION IGNORE_INDEX TOTAL_WEIGHT)
            ContiguousSelf;
        NllLoss2dForward "nll_loss2d_forward" (SELF TARGET WEIGHT REDUCTION IGNORE_INDEX) NllLoss [Checks];
        NllLossBackward "nll_loss_backward" (GRAD_OUTPUT SELF TARGET WEIGHT REDUCTION IGNORE_INDEX TOTAL_WEIGHT)
            ContiguousSelf;
        NllLossForward "nll_loss_forward" (SELF TARGET WEIGHT REDUCTION IGNORE_INDEX) NllLoss [Checks RaisesIndexError];
        SmoothL1Loss "smooth_l1_loss" (SELF TARGET REDUCTION BETA) Loss;
        SmoothL1LossBackward "smooth_l1_loss_backward" (GRAD_OUTPUT SELF TARGET REDUCTION BETA) LossBackward;
    }
    Factory {
        Arange "arange" (END DTYPE LAYOUT DEVICE PIN_MEMORY) Arange;
        ArangeStart "arange.start" (START END DTYPE LAYOUT DEVICE PIN_MEMORY) Arange;
        ArangeStartStep "arange.start_step" (START END STEP DTYPE LAYOUT DEVICE PIN_MEMORY) Arange;
        CloneTensor "clone" (SELF MEMORY_FORMAT) Clone;
        CopyFrom "copy" (SELF SRC NON_BLOCKING) Copy [Overwrites MixesDevices];
        Empty "empty.memory_format" (SIZE DTYPE LAYOUT DEVICE PIN_MEMORY MEMORY_FORMAT) Sized;
        EmptyLike "empty_like" (SELF DTYPE LAYOUT DEVICE PIN_MEMORY MEMORY_FORMAT) SizedLike;
        EmptyStrided "empty_strided" (SIZE STRIDE DTYPE LAYOUT DEVICE PIN_MEMORY) Strided [Capturable];
        Eye "eye" (N DTYPE LAYOUT DEVICE PIN_MEMORY) Eye;
        EyeM "eye.m" (N M DTYPE LAYOUT DEVICE PIN_MEMORY) Eye;
        FillScalar "fill.Scalar" (SELF VALUE) LikeFirst [Fills Overwrites];
        FillTensor "fill.Tensor" (SELF VALUE) LikeFirst [Fills Overwrites];
        Full "full" (SIZE FILL_VALUE DTYPE LAYOUT DEVICE PIN_MEMORY) Sized;
        FullLike "full_like" (SELF FILL_VALUE DTYPE LAYOUT DEVICE PIN_MEMORY MEMORY_FORMAT) SizedLike;
        LiftFreshCopy "lift_fresh_copy" (SELF) Tried;
        NewEmpty "new_empty" (SELF SIZE DTYPE LAYOUT DEVICE PIN_MEMORY) Sized;
        NewEmptyStrided "new_empty_strided" (SELF SIZE STRIDE DTYPE LAYOUT DEVICE PIN_MEMORY) Strided;
        NewFull "new_full" (SELF SIZE FILL_VALUE DTYPE LAYOUT DEVICE PIN_MEMORY) Sized;
        NewOnes "new_ones" (SELF SIZE DTYPE LAYOUT DEVICE PIN_MEMORY) Sized;
        NewZeros "new_zeros" (SELF SIZE DTYPE LAYOUT DEVICE PIN_MEMORY) Sized;
        Ones "ones" (SIZE DTYPE LAYOUT DEVICE PIN_MEMORY) Sized;
        OnesLike "ones_like" (SELF DTYPE LAYOUT DEVICE PIN_MEMORY MEMORY_FORMAT) SizedLike;
        ScalarTensor "scalar_tensor" (S DTYPE LAYOUT DEVICE PIN_MEMORY) ScalarTensor;
        ToCopy "_to_copy" (SELF DTYPE LAYOUT DEVICE PIN_MEMORY NON_BLOCKING MEMORY_FORMAT) SizedLike;
        Zero "zero" (SELF) LikeFirst [Overwrites];
        Zeros "zeros" (SIZE DTYPE LAYOUT DEVICE PIN_MEMORY) Sized;
        ZerosLike "zeros_like" (SELF DTYPE LAYOUT DEVICE PIN_MEMORY MEMORY_FORMAT) SizedLike;
    }
    Shaping {
        Cat "cat" (TENSORS DIM) Cat [Capturable];
        ConstantPadNd "constant_pad_nd" (SELF PAD VALUE) ConstantPad;
        Flip "flip" (SELF DIMS) LikeFirst;
        Repeat "repeat" (SELF REPEATS) Repeat;
        Roll "roll" (SELF SHIFTS DIMS) Roll;
        SelectBackward "select_backward" (GRAD_OUTPUT INPUT_SIZES DIM INDEX) ViewBackward;
        SliceBackward "slice_backward" (GRAD_OUTPUT INPUT_SIZES DIM START END STEP) ViewBackward;
        Stack "stack" (TENSORS DIM) Stack;
    }
    Indexing {
        Embedding "embedding" (WEIGHT INDICES PADDING_IDX SCALE_GRAD_BY_FREQ SPARSE) Embedding [Checks
            RaisesIndexError];
        Gather "gather" (SELF DIM INDEX SPARSE_GRAD) Gather [Checks];
        IndexFillIntScalar "index_fill.int_Scalar" (SELF DIM INDEX VALUE) LikeFirst [Checks RaisesIndexError Fills];
        IndexSelect "index_select" (SELF DIM INDEX) IndexSelect [Checks RaisesIndexError];
        IndexTensor "index.Tensor" (SELF INDICES) Index [Checks RaisesIndexError MixesDevices];
        UnsafeIndexTensor "_unsafe_index.Tensor" (SELF INDICES) Tried;
    }
    Pooling {
        AdaptiveAvgPool2d "_adaptive_avg_pool2d" (SELF OUTPUT_SIZE) Resample;
        AdaptiveAvgPool2dBackward "_adaptive_avg_pool2d_backward" (GRAD_OUTPUT SELF) PoolBackward;
        AdaptiveAvgPool3d "_adaptive_avg_pool3d" (SELF OUTPUT_SIZE) Resample;
        AdaptiveAvgPool3dBackward "_adaptive_avg_pool3d_backward" (GRAD_OUTPUT SELF) PoolBackward;
        AvgPool2d "avg_pool2d" (SELF KERNEL_SIZE STRIDE PADDING CEIL_MODE COUNT_INCLUDE_PAD DIVISOR_OVERRIDE) Pool
            [Capturable];
        AvgPool2dBackward "avg_pool2d_backward" (GRAD_OUTPUT SELF KERNEL_SIZE STRIDE PADDING CEIL_MODE COUNT_INCLUDE_PAD
            DIVISOR_OVERRIDE) PoolBackward [Capturable];
        AvgPool3d "avg_pool3d" (SELF KERNEL_SIZE STRIDE PADDING CEIL_MODE COUNT_INCLUDE_PAD DIVISOR_OVERRIDE) Pool;
        AvgPool3dBackward "avg_pool3d_backward" (GRAD_OUTPUT SELF KERNEL_SIZE STRIDE PADDING CEIL_MODE COUNT_INCLUDE_PAD
            DIVISOR_OVERRIDE) PoolBackward;
        MaxPool2d "max_pool2d_with_indices" (SELF KERNEL_SIZE STRIDE PADDING DILATION CEIL_MODE) Pool [Capturable];
        MaxPool2dBackward "max_pool2d_with_indices_backward" (GRAD_OUTPUT SELF KERNEL_SIZE STRIDE PADDING DILATION
            CEIL_MODE INDICES) PoolBackward [Capturable];
    }
    Resampling {
        UpsampleNearest1d "upsample_nearest1d" (SELF OUTPUT_SIZE SCALES) Resample;
        UpsampleNearest1dBackward "upsample_nearest1d_backward" (GRAD_OUTPUT OUTPUT_SIZE INPUT_SIZE SCALES)
            ResampleBackward;
        UpsampleNearest2d "upsample_nearest2d" (SELF OUTPUT_SIZE SCALES_H SCALES_W) Resample;
        UpsampleNearest2dBackward "upsample_nearest2d_backward" (GRAD_OUTPUT OUTPUT_SIZE INPUT_SIZE SCALES_H SCALES_W)
            ResampleBackward;
        UpsampleNearest3d "upsample_nearest3d" (SELF OUTPUT_SIZE SCALES_D SCALES_H SCALES_W) Resample;
        UpsampleNearest3dBackward "upsample_nearest3d_backward" (GRAD_OUTPUT OUTPUT_SIZE INPUT_SIZE SCALES_D SCALES_H
            SCALES_W) ResampleBackward;
        UpsampleNearestExact1d "_upsample_nearest_exact1d" (SELF OUTPUT_SIZE SCALES) Resample;
        UpsampleNearestExact1dBackward "_upsample_nearest_exact1d_backward" (GRAD_OUTPUT OUTPUT_SIZE INPUT_SIZE SCALES)
            ResampleBackward;
        UpsampleNearestExact2d "_upsample_nearest_exact2d" (SELF OUTPUT_SIZE SCALES_H SCALES_W) Resample;
        UpsampleNearestExact2dBackward "_upsample_nearest_exact2d_backward" (GRAD_OUTPUT OUTPUT_SIZE INPUT_SIZE SCALES_H
            SCALES_W) ResampleBackward;
        UpsampleNearestExact3d "_upsample_nearest_exact3d" (SELF OUTPUT_SIZE SCALES_D SCALES_H SCALES_W) Tried;
        UpsampleNearestExact3dBackward "_upsample_nearest_exact3d_backward" (GRAD_OUTPUT OUTPUT_SIZE INPUT_SIZE SCALES_D
            SCALES_H SCALES_W) Tried;
    }
    Product {
        Addmm "addmm" (SELF MAT1 MAT2 BETA ALPHA) Product [Capturable];
        AddmmDtype "addmm.dtype" (SELF MAT1 MAT2 OUT_DTYPE BETA ALPHA) Tried [Capturable];
        Baddbmm "baddbmm" (SELF BATCH1 BATCH2 BETA ALPHA) Product [Capturable];
        Bmm "bmm" (SELF MAT2) Product [Capturable];
        IntMm "_int_mm" (SELF MAT2) Tried [Capturable];
        Mm "mm" (SELF MAT2) Product [Capturable];
        MmDtype "mm.dtype" (SELF MAT2 OUT_DTYPE) Tried [Capturable];
    }
    Convolution {
        Convolution "convolution" (INPUT WEIGHT BIAS STRIDE PADDING DILATION TRANSPOSED OUTPUT_PADDING GROUPS)
            Convolution [Capturable UsesCudnn];
        ConvolutionBackward "convolution_backward" (GRAD_OUTPUT INPUT WEIGHT BIAS_SIZES STRIDE PADDING DILATION
            TRANSPOSED OUTPUT_PADDING GROUPS OUTPUT_MASK) ConvolutionBackward [Capturable UsesCudnn];
    }
    Attention {
        FlashAttentionForCpu "_scaled_dot_product_flash_attention_for_cpu" (QUERY KEY VALUE DROPOUT_P IS_CAUSAL
            ATTN_MASK SCALE) Attention;
        FlashAttentionForCpuBackward "_scaled_dot_product_flash_attention_for_cpu_backward" (GRAD_OUT QUERY KEY VALUE
            OUT LOGSUMEXP DROPOUT_P IS_CAUSAL ATTN_MASK SCALE) AttentionBackward;
    }
    View {
        Alias "alias" (SELF) Alias;
        AsStrided "as_strided" (SELF SIZE STRIDE STORAGE_OFFSET) AsStrided;
        AsStridedInPlace "as_strided_" (SELF SIZE STRIDE STORAGE_OFFSET) AsStrided;
        Detach "detach" (SELF) Alias;
        DetachInPlace "detach_" (SELF) Alias;
        Diagonal "diagonal" (SELF OFFSET DIM1 DIM2) Diagonal;
        Expand "expand" (SELF SIZE IMPLICIT) Expand;
        LiftFresh "lift_fresh" (SELF) Alias;
        Permute "permute" (SELF DIMS) Permute;
        ReshapeAlias "_reshape_alias" (SELF SIZE STRIDE) Reshape;
        Select "select.int" (SELF DIM INDEX) Select;
        Slice "slice.Tensor" (SELF DIM START END STEP) Slice;
        SplitTensor "split.Tensor" (SELF SPLIT_SIZE DIM) Split;
        SplitWithSizes "split_with_sizes" (SELF SPLIT_SIZES DIM) SplitWithSizes;
        Squeeze "squeeze" (SELF) Squeeze;
        SqueezeDim "squeeze.dim" (SELF DIM) Squeeze;
        SqueezeDims "squeeze.dims" (SELF DIM) Squeeze;
        SqueezeInPlace "squeeze_" (SELF) Squeeze;
        SqueezeInPlaceDim "squeeze_.dim" (SELF DIM) Squeeze;
        SqueezeInPlaceDims "squeeze_.dims" (SELF DIM) Squeeze;
        TransposeInPlace "transpose_" (SELF DIM0 DIM1) Transpose;
        TransposeInt "transpose.int" (SELF DIM0 DIM1) Transpose;
        TransposeMatrix "t" (SELF) TransposeMatrix;
        TransposeMatrixInPlace "t_" (SELF) TransposeMatrix;
        UnbindInt "unbind.int" (SELF DIM) Unbind;
        Unfold "unfold" (SELF DIMENSION SIZE STEP) Unfold;
        UnsafeSplitTensor "unsafe_split.Tensor" (SELF SPLIT_SIZE DIM) Split;
        UnsafeSplitWithSizes "unsafe_split_with_sizes" (SELF SPLIT_SIZES DIM) SplitWithSizes;
        UnsafeView "_unsafe_view" (SELF SIZE) Reshape;
        Unsqueeze "unsqueeze" (SELF DIM) Unsqueeze;
        UnsqueezeInPlace "unsqueeze_" (SELF DIM) Unsqueeze;
        ViewAs "view" (SELF SIZE) Reshape;
        ViewAsComplex "view_as_complex" (SELF) ViewAsComplex;
        ViewAsReal "view_as_real" (SELF) ViewAsReal;
        ViewDtype "view.dtype" (SELF DTYPE) ViewDtype;
    }
    Aten {
        AdaptiveMaxPool2d "adaptive_max_pool2d" (SELF OUTPUT_SIZE) Resample;
        AdaptiveMaxPool2dBackward "adaptive_max_pool2d_backward" (GRAD_OUTPUT SELF INDICES) PoolBackward;
        AdaptiveMaxPool3d "adaptive_max_pool3d" (SELF OUTPUT_SIZE) Resample;
        AdaptiveMaxPool3dBackward "adaptive_max_pool3d_backward" (GRAD_OUTPUT SELF INDICES) PoolBackward;
        AddReluScalar "_add_relu.Scalar" (SELF OTHER ALPHA) Pointwise;
        AddReluTensor "_add_relu.Tensor" (SELF OTHER ALPHA) Pointwise;
        AddmmInPlace "addmm_" (SELF MAT1 MAT2 BETA ALPHA) Tried;
        Addmv "addmv" (SELF MAT VEC BETA ALPHA) Product [Capturable];
        AliasCopy "alias_copy" (SELF) Tried [Capturable];
        Aminmax "aminmax" (SELF DIM KEEPDIM) Extreme;
        AsStridedScatter "as_strided_scatter" (SELF SRC SIZE STRIDE STORAGE_OFFSET) Tried;
        AssertScalar "_assert_scalar" (SELF ASSERT_MSG) Tried;
        BaddbmmDtype "baddbmm.dtype" (SELF BATCH1 BATCH2 OUT_DTYPE BETA ALPHA) Tried [Capturable];
        Bernoulli "bernoulli" (SELF GENERATOR) ContiguousFirst;
        BernoulliInPlaceFloat "bernoulli_.float" (SELF P GENERATOR) RandomFill;
        BernoulliInPlaceTensor "bernoulli_.Tensor" (SELF P GENERATOR) Bernoulli;
        BernoulliP "bernoulli.p" (SELF P GENERATOR) LikeFirst;
        BinaryCrossEntropy "binary_cross_entropy" (SELF TARGET WEIGHT REDUCTION) Loss [Checks];
        BinaryCrossEntropyBackward "binary_cross_entropy_backward" (GRAD_OUTPUT SELF TARGET WEIGHT REDUCTION)
            LossBackward;
        Bincount "bincount" (SELF WEIGHTS MINLENGTH) Bincount [Checks];
        BmmDtype "bmm.dtype" (SELF MAT2 OUT_DTYPE) Tried [Capturable];
        BroadcastTensors "broadcast_tensors" (TENSORS) Tried;
        BucketizeTensor "bucketize.Tensor" (SELF BOUNDARIES OUT_INT32 RIGHT) ContiguousFirst;
        CauchyInPlace "cauchy_" (SELF MEDIAN SIGMA GENERATOR) RandomFill;
        Complex "complex" (REAL IMAG) Pointwise;
        Conj "_conj" (SELF) Tried;
        ConjPhysical "_conj_physical" (SELF) LikeFirst;
        CopyInPlace "copy_" (SELF SRC NON_BLOCKING) Tried [Capturable];
        CountNonzero "count_nonzero" (SELF DIM) Reduction;
        CountNonzeroDimIntList "count_nonzero.dim_IntList" (SELF DIM) Reduction;
        CtcLoss "_ctc_loss" (LOG_PROBS TARGETS INPUT_LENGTHS TARGET_LENGTHS BLANK ZERO_INFINITY) Tried;
        CtcLossBackward "_ctc_loss_backward" (GRAD LOG_PROBS TARGETS INPUT_LENGTHS TARGET_LENGTHS NEG_LOG_LIKELIHOOD
            LOG_ALPHA BLANK ZERO_INFINITY) CtcLossBackward;
        CtcLossBackwardTensor "_ctc_loss_backward.Tensor" (GRAD LOG_PROBS TARGETS INPUT_LENGTHS TARGET_LENGTHS
            NEG_LOG_LIKELIHOOD LOG_ALPHA BLANK ZERO_INFINITY) CtcLossBackward;
        CtcLossTensor "_ctc_loss.Tensor" (LOG_PROBS TARGETS INPUT_LENGTHS TARGET_LENGTHS BLANK ZERO_INFINITY) CtcLoss;
        CudnnAttention "_scaled_dot_product_cudnn_attention" (QUERY KEY VALUE ATTN_BIAS COMPUTE_LOG_SUMEXP DROPOUT_P
            IS_CAUSAL RETURN_DEBUG_MASK SCALE) Tried [Capturable GpuAttention UsesCudnn];
        CudnnAttentionBackward "_scaled_dot_product_cudnn_attention_backward" (GRAD_OUT QUERY KEY VALUE OUT LOGSUMEXP
            PHILOX_SEED PHILOX_OFFSET ATTN_BIAS CUM_SEQ_Q CUM_SEQ_K MAX_Q MAX_K DROPOUT_P IS_CAUSAL SCALE) Tried
            [Capturable GpuAttention UsesCudnn];
        CudnnBatchNorm "cudnn_batch_norm" (INPUT WEIGHT BIAS RUNNING_MEAN RUNNING_VAR TRAINING
            EXPONENTIAL_AVERAGE_FACTOR EPSILON) Tried [UpdatesStatistics UsesCudnn];
        Cummax "cummax" (SELF DIM) ContiguousFirst;
        Cummin "cummin" (SELF DIM) ContiguousFirst;
        Cumprod "cumprod" (SELF DIM DTYPE) ContiguousFirst;
        Cumsum "cumsum" (SELF DIM DTYPE) ContiguousFirst [Capturable];
        Deg2rad "deg2rad" (SELF) LikeFirst;
        DiagEmbed "diag_embed" (SELF OFFSET DIM1 DIM2) DiagEmbed;
        DiagonalBackward "diagonal_backward" (GRAD_OUTPUT INPUT_SIZES OFFSET DIM1 DIM2) ViewBackward;
        DiagonalScatter "diagonal_scatter" (SELF SRC OFFSET DIM1 DIM2) ViewScatter;
        Dot "dot" (SELF TENSOR) Product [Capturable];
        Dropout "native_dropout" (INPUT P TRAIN) Dropout [Capturable];
        EfficientAttention "_scaled_dot_product_efficient_attention" (QUERY KEY VALUE ATTN_BIAS COMPUTE_LOG_SUMEXP
            DROPOUT_P IS_CAUSAL SCALE) Tried [Capturable GpuAttention];
        EfficientAttentionBackward "_scaled_dot_product_efficient_attention_backward" (GRAD_OUT_ QUERY KEY VALUE
            ATTN_BIAS OUT LOGSUMEXP PHILOX_SEED PHILOX_OFFSET DROPOUT_P GRAD_INPUT_MASK IS_CAUSAL SCALE) Tried
            [Capturable GpuAttention];
        EfficientZeros "_efficientzerotensor" (SIZE DTYPE LAYOUT DEVICE PIN_MEMORY) Tried;
        EmbeddingDenseBackward "embedding_dense_backward" (GRAD_OUTPUT INDICES NUM_WEIGHTS PADDING_IDX
            SCALE_GRAD_BY_FREQ) EmbeddingBackward [Capturable];
        Equal "equal" (SELF OTHER) Tried;
        ExponentialInPlace "exponential_" (SELF LAMBD GENERATOR) RandomFill;
        FlashAttention "_scaled_dot_product_flash_attention" (QUERY KEY VALUE DROPOUT_P IS_CAUSAL RETURN_DEBUG_MASK
            SCALE) Tried [Capturable GpuAttention];
        FlashAttentionBackward "_scaled_dot_product_flash_attention_backward" (GRAD_OUT QUERY KEY VALUE OUT LOGSUMEXP
            CUM_SEQ_Q CUM_SEQ_K MAX_Q MAX_K DROPOUT_P IS_CAUSAL PHILOX_SEED PHILOX_OFFSET SCALE) Tried [Capturable
            GpuAttention];
        FlashAttentionQuantized "_scaled_dot_product_flash_attention.quantized" (QUERY KEY VALUE Q_DESCALE K_DESCALE
            V_DESCALE DROPOUT_P IS_CAUSAL RETURN_DEBUG_MASK SCALE) Tried [Capturable GpuAttention];
        FrexpTensor "frexp.Tensor" (SELF) LikeFirst;
        GeometricInPlace "geometric_" (SELF P GENERATOR) RandomFill;
        GluBackward "glu_backward" (GRAD_OUTPUT SELF DIM) ContiguousSelf;
        GridSampler2d "grid_sampler_2d" (INPUT GRID INTERPOLATION_MODE PADDING_MODE ALIGN_CORNERS) GridSample;
        GridSampler2dBackward "grid_sampler_2d_backward" (GRAD_OUTPUT INPUT GRID INTERPOLATION_MODE PADDING_MODE
            ALIGN_CORNERS OUTPUT_MASK) GridSampleBackward;
        GridSampler3d "grid_sampler_3d" (INPUT GRID INTERPOLATION_MODE PADDING_MODE ALIGN_CORNERS) GridSample;
        GridSampler3dBackward "grid_sampler_3d_backward" (GRAD_OUTPUT INPUT GRID INTERPOLATION_MODE PADDING_MODE
            ALIGN_CORNERS OUTPUT_MASK) GridSampleBackward;
        HardshrinkBackward "hardshrink_backward" (GRAD_OUT SELF LAMBD) Pointwise;
        Im2col "im2col" (SELF KERNEL_SIZE DILATION PADDING STRIDE) Patches;
        IndexAdd "index_add" (SELF DIM INDEX SOURCE ALPHA) IndexUpdate [Checks];
        IndexAddInPlace "index_add_" (SELF DIM INDEX SOURCE ALPHA) Tried;
        IndexCopy "index_copy" (SELF DIM INDEX SOURCE) IndexUpdate [Checks RaisesIndexError];
        IndexCopyInPlace "index_copy_" (SELF DIM INDEX SOURCE) Tried;
        IndexFillIntTensor "index_fill.int_Tensor" (SELF DIM INDEX VALUE) LikeFirst [Checks RaisesIndexError Fills];
        IndexPut "index_put" (SELF INDICES VALUES ACCUMULATE) IndexPut [Checks RaisesIndexError MixesDevices];
        IndexPutImplInPlace "_index_put_impl_" (SELF INDICES VALUES ACCUMULATE UNSAFE) Tried;
        IndexPutInPlace "index_put_" (SELF INDICES VALUES ACCUMULATE) Tried;
        IndexReduce "index_reduce" (SELF DIM INDEX SOURCE REDUCE INCLUDE_SELF) IndexUpdate [Checks];
        IsSameSize "is_same_size" (SELF OTHER) Tried;
        IsinTensorScalar "isin.Tensor_Scalar" (ELEMENTS TEST_ELEMENT ASSUME_UNIQUE INVERT) ContiguousFirst;
        IsinTensorTensor "isin.Tensor_Tensor" (ELEMENTS TEST_ELEMENTS ASSUME_UNIQUE INVERT) ContiguousFirst;
        LdexpTensor "ldexp.Tensor" (SELF OTHER) Ldexp;
        LinalgLstsq "linalg_lstsq" (SELF B RCOND DRIVER) Tried;
        Linspace "linspace" (START END STEPS DTYPE LAYOUT DEVICE PIN_MEMORY) Linspace;
        LocalScalarDense "_local_scalar_dense" (SELF) Tried;
        LogNormalInPlace "log_normal_" (SELF MEAN STD GENERATOR) RandomFill;
        LogSigmoidBackward "log_sigmoid_backward" (GRAD_OUTPUT SELF BUFFER) LogSigmoidBackward;
        LogSigmoidForward "log_sigmoid_forward" (SELF) ContiguousFirst;
        Logcumsumexp "logcumsumexp" (SELF DIM) ContiguousFirst;
        LshiftScalar "__lshift__.Scalar" (SELF OTHER) Pointwise;
        LshiftTensor "__lshift__.Tensor" (SELF OTHER) Pointwise;
        MaskedScatter "masked_scatter" (SELF MASK SOURCE) MaskedScatter [Checks];
        MaskedScatterBackward "masked_scatter_backward" (GRAD_OUTPUT MASK SIZES) MaskedScatterBackward;
        MaskedSelect "masked_select" (SELF MASK) MaskedSelect;
        MaxPool3d "max_pool3d_with_indices" (SELF KERNEL_SIZE STRIDE PADDING DILATION CEIL_MODE) Pool;
        MaxPool3dBackward "max_pool3d_with_indices_backward" (GRAD_OUTPUT SELF KERNEL_SIZE STRIDE PADDING DILATION
            CEIL_MODE INDICES) PoolBackward;
        Median "median" (SELF) Reduction;
        MedianDim "median.dim" (SELF DIM KEEPDIM) Extreme;
        MkldnnRnnLayer "mkldnn_rnn_layer" (INPUT WEIGHT0 WEIGHT1 WEIGHT2 WEIGHT3 HX_ CX_ REVERSE BATCH_SIZES MODE
            HIDDEN_SIZE NUM_LAYERS HAS_BIASES BIDIRECTIONAL BATCH_FIRST TRAIN) Lstm;
        MkldnnRnnLayerBackward "mkldnn_rnn_layer_backward" (INPUT WEIGHT1 WEIGHT2 WEIGHT3 WEIGHT4 HX_ CX_TMP OUTPUT HY_
            CY_ GRAD_OUTPUT GRAD_HY GRAD_CY REVERSE MODE HIDDEN_SIZE NUM_LAYERS HAS_BIASES TRAIN BIDIRECTIONAL
            BATCH_SIZES BATCH_FIRST WORKSPACE) LstmBackward;
        Mode "mode" (SELF DIM KEEPDIM) Extreme;
        Mv "mv" (SELF VEC) Product [Capturable];
        Mvlgamma "mvlgamma" (SELF P) ContiguousFirst;
        NanToNum "nan_to_num" (SELF NAN POSINF NEGINF) LikeFirst;
        Nanmedian "nanmedian" (SELF) Reduction;
        NanmedianDim "nanmedian.dim" (SELF DIM KEEPDIM) Extreme;
        Nansum "nansum" (SELF DIM KEEPDIM DTYPE) Reduction;
        NegView "_neg_view" (SELF) Tried;
        Nonzero "nonzero" (SELF) Nonzero;
        NormScalar "norm.Scalar" (SELF P) Norm;
        NormScalarOptDim "norm.ScalarOpt_dim" (SELF P DIM KEEPDIM) Norm;
        NormScalarOptDimDtype "norm.ScalarOpt_dim_dtype" (SELF P DIM KEEPDIM DTYPE) Norm;
        NormScalarOptDtype "norm.ScalarOpt_dtype" (SELF P DTYPE) Norm;
        NormalFloatFloat "normal.float_float" (MEAN STD SIZE GENERATOR DTYPE LAYOUT DEVICE PIN_MEMORY) Sized
            [DrawsFloats];
        NormalFloatTensor "normal.float_Tensor" (MEAN STD GENERATOR) Normal [DrawsFloats];
        NormalInPlace "normal_" (SELF MEAN STD GENERATOR) RandomFill [Capturable];
        NormalTensorFloat "normal.Tensor_float" (MEAN STD GENERATOR) Normal [DrawsFloats];
        NormalTensorTensor "normal.Tensor_Tensor" (MEAN STD GENERATOR) Normal [DrawsFloats];
        PixelShuffle "pixel_shuffle" (SELF UPSCALE_FACTOR) PixelShuffle;
        PixelUnshuffle "pixel_unshuffle" (SELF DOWNSCALE_FACTOR) PixelShuffle;
        Polar "polar" (ABS ANGLE) Pointwise;
        Rad2deg "rad2deg" (SELF) LikeFirst;
        Rand "rand" (SIZE DTYPE LAYOUT DEVICE PIN_MEMORY) Sized [Capturable DrawsFloats];
        RandGenerator "rand.generator" (SIZE GENERATOR DTYPE LAYOUT DEVICE PIN_MEMORY) Sized [Capturable DrawsFloats];
        RandLike "rand_like" (SELF DTYPE LAYOUT DEVICE PIN_MEMORY MEMORY_FORMAT) SizedLike [Capturable DrawsFloats];
        RandLikeGenerator "rand_like.generator" (SELF GENERATOR DTYPE LAYOUT DEVICE PIN_MEMORY MEMORY_FORMAT) SizedLike
            [Capturable DrawsFloats];
        Randint "randint" (HIGH SIZE DTYPE LAYOUT DEVICE PIN_MEMORY) Sized [DrawsInts];
        RandintGenerator "randint.generator" (HIGH SIZE GENERATOR DTYPE LAYOUT DEVICE PIN_MEMORY) Sized [DrawsInts];
        RandintLike "randint_like" (SELF HIGH DTYPE LAYOUT DEVICE PIN_MEMORY MEMORY_FORMAT) SizedLike;
        RandintLikeGenerator "randint_like.generator" (SELF HIGH GENERATOR DTYPE LAYOUT DEVICE PIN_MEMORY MEMORY_FORMAT)
            SizedLike;
        RandintLikeLowDtype "randint_like.low_dtype" (SELF LOW HIGH DTYPE LAYOUT DEVICE PIN_MEMORY MEMORY_FORMAT)
            SizedLike;
        RandintLikeLowGeneratorDtype "randint_like.low_generator_dtype" (SELF LOW HIGH GENERATOR DTYPE LAYOUT DEVICE
            PIN_MEMORY MEMORY_FORMAT) SizedLike;
        RandintLikeTensor "randint_like.Tensor" (SELF HIGH DTYPE LAYOUT DEVICE PIN_MEMORY MEMORY_FORMAT) SizedLike;
        RandintLikeTensorGenerator "randint_like.Tensor_generator" (SELF HIGH GENERATOR DTYPE LAYOUT DEVICE PIN_MEMORY
            MEMORY_FORMAT) SizedLike;
        RandintLow "randint.low" (LOW HIGH SIZE DTYPE LAYOUT DEVICE PIN_MEMORY) Sized [DrawsInts];
        RandintLowGenerator "randint.low_generator" (LOW HIGH SIZE GENERATOR DTYPE LAYOUT DEVICE PIN_MEMORY) Sized
            [DrawsInts];
        Randn "randn" (SIZE DTYPE LAYOUT DEVICE PIN_MEMORY) Sized [Capturable DrawsFloats];
        RandnGenerator "randn.generator" (SIZE GENERATOR DTYPE LAYOUT DEVICE PIN_MEMORY) Sized [Capturable DrawsFloats];
        RandnLike "randn_like" (SELF DTYPE LAYOUT DEVICE PIN_MEMORY MEMORY_FORMAT) SizedLike [Capturable DrawsFloats];
        RandnLikeGenerator "randn_like.generator" (SELF GENERATOR DTYPE LAYOUT DEVICE PIN_MEMORY MEMORY_FORMAT)
            SizedLike [Capturable DrawsFloats];
        RandomInPlace "random_" (SELF GENERATOR) RandomFill;
        RandomInPlaceFrom "random_.from" (SELF FROM TO GENERATOR) RandomFill;
        RandomInPlaceTo "random_.to" (SELF TO GENERATOR) RandomFill;
        Randperm "randperm" (N DTYPE LAYOUT DEVICE PIN_MEMORY) Randperm [DrawsInts];
        RandpermGenerator "randperm.generator" (N GENERATOR DTYPE LAYOUT DEVICE PIN_MEMORY) Randperm [DrawsInts];
        ReflectionPad1d "reflection_pad1d" (SELF PADDING) EdgePad;
        ReflectionPad1dBackward "reflection_pad1d_backward" (GRAD_OUTPUT SELF PADDING) EdgePadBackward;
        ReflectionPad2d "reflection_pad2d" (SELF PADDING) EdgePad;
        ReflectionPad2dBackward "reflection_pad2d_backward" (GRAD_OUTPUT SELF PADDING) EdgePadBackward;
        ReflectionPad3d "reflection_pad3d" (SELF PADDING) EdgePad;
        ReflectionPad3dBackward "reflection_pad3d_backward" (GRAD_OUTPUT SELF PADDING) EdgePadBackward;
        RepeatInterleaveTensor "repeat_interleave.Tensor" (REPEATS OUTPUT_SIZE) RepeatInterleave [Checks];
        ReplicationPad1d "replication_pad1d" (SELF PADDING) EdgePad;
        ReplicationPad1dBackward "replication_pad1d_backward" (GRAD_OUTPUT SELF PADDING) EdgePadBackward;
        ReplicationPad2d "replication_pad2d" (SELF PADDING) EdgePad;
        ReplicationPad2dBackward "replication_pad2d_backward" (GRAD_OUTPUT SELF PADDING) EdgePadBackward;
        ReplicationPad3d "replication_pad3d" (SELF PADDING) EdgePad;
        ReplicationPad3dBackward "replication_pad3d_backward" (GRAD_OUTPUT SELF PADDING) EdgePadBackward;
        Reshape "reshape" (SELF SHAPE) Tried;
        ResizeAsInPlace "resize_as_" (SELF THE_TEMPLATE MEMORY_FORMAT) Tried;
        ResizeInPlace "resize_" (SELF SIZE MEMORY_FORMAT) Tried;
        RreluWithNoiseBackward "rrelu_with_noise_backward" (GRAD_OUTPUT SELF NOISE LOWER UPPER TRAINING SELF_IS_RESULT)
            Pointwise;
        RshiftScalar "__rshift__.Scalar" (SELF OTHER) Pointwise;
        RshiftTensor "__rshift__.Tensor" (SELF OTHER) Pointwise;
        ScaledMm "_scaled_mm" (SELF MAT2 SCALE_A SCALE_B BIAS SCALE_RESULT OUT_DTYPE USE_FAST_ACCUM) Tried [Capturable];
        ScatterAdd "scatter_add" (SELF DIM INDEX SRC) Scatter [Checks];
        ScatterInPlaceSrc "scatter_.src" (SELF DIM INDEX SRC) Tried;
        ScatterReduce "scatter.reduce" (SELF DIM INDEX SRC REDUCE) Scatter [Checks Fills];
        ScatterReduceTwo "scatter_reduce.two" (SELF DIM INDEX SRC REDUCE INCLUDE_SELF) Scatter [Checks];
        ScatterSrc "scatter.src" (SELF DIM INDEX SRC) Scatter [Checks Fills];
        ScatterValue "scatter.value" (SELF DIM INDEX VALUE) Scatter [Checks Fills];
        ScatterValueReduce "scatter.value_reduce" (SELF DIM INDEX VALUE REDUCE) Scatter [Checks Fills];
        SegmentReduce "segment_reduce" (DATA REDUCE LENGTHS INDICES OFFSETS AXIS UNSAFE INITIAL) Tried;
        SelectScatter "select_scatter" (SELF SRC DIM INDEX) ViewScatter;
        Sizes "size" (SELF) Tried;
        SliceScatter "slice_scatter" (SELF SRC DIM START END STEP) ViewScatter;
        SoftMarginLoss "soft_margin_loss" (SELF TARGET REDUCTION) Loss;
        SoftMarginLossBackward "soft_margin_loss_backward" (GRAD_OUTPUT SELF TARGET REDUCTION) LossBackward;
        SoftshrinkBackward "softshrink_backward" (GRAD_OUTPUT SELF LAMBD) Pointwise;
        Sort "sort" (SELF DIM DESCENDING) LikeFirst;
        SortStable "sort.stable" (SELF STABLE DIM DESCENDING) LikeFirst;
        SymSizeInt "sym_size.int" (SELF DIM) Tried;
        SymStorageOffset "sym_storage_offset" (SELF) Tried;
        Take "take" (SELF INDEX) Take [Checks RaisesIndexError];
        Topk "topk" (SELF K DIM LARGEST SORTED) Topk;
        UnfoldBackward "unfold_backward" (GRAD_IN INPUT_SIZES DIM SIZE STEP) ViewBackward;
        UniformInPlace "uniform_" (SELF FROM TO GENERATOR) RandomFill [Capturable];
        Unique2 "_unique2" (SELF SORTED RETURN_INVERSE RETURN_COUNTS) Unique;
        UniqueConsecutive "unique_consecutive" (SELF RETURN_INVERSE RETURN_COUNTS DIM) Unique;
        UniqueDim "unique_dim" (SELF DIM SORTED RETURN_INVERSE RETURN_COUNTS) Unique;
        UniqueDimConsecutive "unique_dim_consecutive" (SELF DIM RETURN_INVERSE RETURN_COUNTS) Unique;
        UniqueValues "_unique" (SELF SORTED RETURN_INVERSE) Unique;
        UnsafeIndexPut "_unsafe_index_put" (SELF INDICES VALUES ACCUMULATE) Tried;
        UpsampleBicubic2d "upsample_bicubic2d" (SELF OUTPUT_SIZE ALIGN_CORNERS SCALES_H SCALES_W) Resample;
        UpsampleBicubic2dBackward "upsample_bicubic2d_backward" (GRAD_OUTPUT OUTPUT_SIZE INPUT_SIZE ALIGN_CORNERS
            SCALES_H SCALES_W) BicubicBackward;
        UpsampleBilinear2d "upsample_bilinear2d" (SELF OUTPUT_SIZE ALIGN_CORNERS SCALES_H SCALES_W) Resample;
        UpsampleBilinear2dBackward "upsample_bilinear2d_backward" (GRAD_OUTPUT OUTPUT_SIZE INPUT_SIZE ALIGN_CORNERS
            SCALES_H SCALES_W) ResampleBackward;
        UpsampleLinear1d "upsample_linear1d" (SELF OUTPUT_SIZE ALIGN_CORNERS SCALES) Resample;
        UpsampleLinear1dBackward "upsample_linear1d_backward" (GRAD_OUTPUT OUTPUT_SIZE INPUT_SIZE ALIGN_CORNERS SCALES)
            ResampleBackward;
        UpsampleTrilinear3d "upsample_trilinear3d" (SELF OUTPUT_SIZE ALIGN_CORNERS SCALES_D SCALES_H SCALES_W) Resample;
        UpsampleTrilinear3dBackward "upsample_trilinear3d_backward" (GRAD_OUTPUT OUTPUT_SIZE INPUT_SIZE ALIGN_CORNERS
            SCALES_D SCALES_H SCALES_W) ResampleBackward;
        Vdot "vdot" (SELF OTHER) Product;
    }
}

declare_shapes! {
    Alias Arange AsStrided Attention AttentionBackward BatchNorm Bernoulli BicubicBackward Bincount Cat
    ChannelNormBackward Clone ConstantPad ContiguousFirst ContiguousSelf Convolution ConvolutionBackward Copy CtcLoss
    CtcLossBackward DiagEmbed Diagonal Dropout EdgePad EdgePadBackward Embedding EmbeddingBackward Expand Extreme Eye
    Gather Glu GridSample GridSampleBackward GroupNorm Index IndexPut IndexSelect IndexUpdate LayerNorm
    LayerNormBackward Ldexp LikeFirst Linspace LogSigmoidBackward Loss LossBackward Lstm LstmBackward MaskedFill
    MaskedScatter MaskedScatterBackward MaskedSelect NllLoss Nonzero Norm Normal Patches Permute PixelShuffle Pointwise
    Pool PoolBackward Power Product RandomFill Randperm Reduction Repeat RepeatInterleave Resample ResampleBackward
    Reshape RmsNorm RmsNormBackward Roll ScalarTensor Scatter Select Sized SizedLike Slice SoftmaxBackward Split
    SplitWithSizes Squeeze Stack Strided Take ThresholdBackward Topk Transpose TransposeMatrix Unbind Unfold Unique
    Unsqueeze Variance ViewAsComplex ViewAsReal ViewBackward ViewDtype ViewScatter
}

declare_parameters! {
    ABS ACCUMULATE ALIGN_CORNERS ALPHA ANGLE APPROXIMATE ASSERT_MSG ASSUME_UNIQUE ATTN_BIAS ATTN_MASK AXIS B BATCH1
    BATCH2 BATCH_FIRST BATCH_SIZES BETA BIAS BIAS_SIZES BIDIRECTIONAL BLANK BOUNDARIES BUFFER C CEIL_MODE
    COMPUTE_LOG_SUMEXP CONDITION CORRECTION COUNT_INCLUDE_PAD CUM_SEQ_K CUM_SEQ_Q CX_ CX_TMP CY_ DATA DELTA DESCENDING
    DEVICE DIAGONAL DILATION DIM DIM0 DIM1 DIM2 DIMENSION DIMS DIVISOR_OVERRIDE DOWNSCALE_FACTOR DRIVER DROPOUT_P DTYPE
    ELEMENTS END EPS EPSILON EXPONENT EXPONENTIAL_AVERAGE_FACTOR FILL_VALUE FROM GENERATOR GRAD GRAD_CY GRAD_HY GRAD_IN
    GRAD_INPUT_MASK GRAD_OUT GRAD_OUTPUT GRAD_OUT_ GRID GROUP GROUPS HALF_TO_FLOAT HAS_BIASES HIDDEN_SIZE HIGH HXW HX_
    HY_ IGNORE_INDEX IMAG IMPLICIT INCLUDE_SELF INDEX INDICES INITIAL INPUT INPUT_DTYPE INPUT_LENGTHS INPUT_SCALE
    INPUT_SIZE INPUT_SIZES INTERPOLATION_MODE INVERT IS_CAUSAL IS_RESULT K KEEPDIM KERNEL_SIZE KEY K_DESCALE LAMBD
    LARGEST LAYOUT LENGTHS LOGSUMEXP LOG_ALPHA LOG_PROBS LOW LOWER M MASK MAT MAT1 MAT2 MAX MAX_K MAX_Q MAX_VAL MEAN
    MEDIAN MEMORY_FORMAT MIN MINLENGTH MIN_VAL MODE MOMENTUM N NAN NEGATIVE_SLOPE NEGINF NEG_LOG_LIKELIHOOD NOISE
    NON_BLOCKING NORMALIZED_SHAPE NUM_LAYERS NUM_WEIGHTS OFFSET OFFSETS ORD OTHER OUT OUTPUT OUTPUT_MASK OUTPUT_PADDING
    OUTPUT_SIZE OUT_DTYPE OUT_INT32 P PAD PADDING PADDING_IDX PADDING_MODE PHILOX_OFFSET PHILOX_SEED PIN_MEMORY POSINF
    POS_WEIGHT QUERY Q_DESCALE RCOND REAL REDUCE REDUCTION REPEATS RETURN_COUNTS RETURN_DEBUG_MASK RETURN_INVERSE
    REVERSE RIGHT ROUNDING_MODE RSTD RUNNING_MEAN RUNNING_VAR S SAVE_INVSTD SAVE_MEAN SCALE SCALES SCALES_D SCALES_H
    SCALES_W SCALE_A SCALE_B SCALE_GRAD_BY_FREQ SCALE_RESULT SELF SELF_IS_RESULT SELF_OR_RESULT SHAPE SHIFTS SIGMA SIZE
    SIZES SORTED SOURCE SPARSE SPARSE_GRAD SPLIT_SIZE SPLIT_SIZES SRC STABLE START STD STEP STEPS STORAGE_OFFSET STRIDE
    TARGET TARGETS TARGET_LENGTHS TENSOR TENSOR1 TENSOR2 TENSORS TEST_ELEMENT TEST_ELEMENTS THE_TEMPLATE THRESHOLD TO
    TOTAL_WEIGHT TRAIN TRAINING TRANSPOSED UNSAFE UPPER UPSCALE_FACTOR USE_FAST_ACCUM VALUE VALUES VEC V_DESCALE WEIGHT
    WEIGHT0 WEIGHT1 WEIGHT2 WEIGHT3 WEIGHT4 WEIGHTS WORKSPACE ZERO_INFINITY
}
