"""The ops that the binary can run. A name without an overload stands for all its overloads."""

# tests/torch/test_core_ops.py compares this list with the binary.
_NAMES = """
    __lshift__ __rshift__ _adaptive_avg_pool2d.default _adaptive_avg_pool2d_backward.default
    _adaptive_avg_pool3d.default _adaptive_avg_pool3d_backward.default _assert_async.msg
    _is_all_true _is_any_true _log_softmax.default _log_softmax_backward_data.default
    _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional.default
    _native_batch_norm_legit_no_training.default _softmax.default _softmax_backward_data.default
    _to_copy _upsample_bicubic2d_aa.default _upsample_bicubic2d_aa_backward.default
    _upsample_bilinear2d_aa.default _upsample_bilinear2d_aa_backward.default
    _upsample_lanczos2d_aa.default _upsample_lanczos2d_aa_backward.default
    _upsample_nearest_exact1d.default _upsample_nearest_exact1d_backward.default
    _upsample_nearest_exact2d.default _upsample_nearest_exact2d_backward.default
    _upsample_nearest_exact3d.default _upsample_nearest_exact3d_backward.default abs acos acosh
    adaptive_max_pool2d.default adaptive_max_pool2d_backward.default adaptive_max_pool3d.default
    adaptive_max_pool3d_backward.default add addmm.default alias all amax amin any
    arange.start_step argmax argmin asin asinh atan atan2 atanh avg_pool2d.default
    avg_pool2d_backward.default avg_pool3d.default avg_pool3d_backward.default bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor bmm.default cat
    ceil clamp clone constant_pad_nd convolution.default convolution_backward.default copy cos
    cosh cummax cummin cumprod cumsum diagonal diagonal_backward diagonal_scatter digamma div
    elu elu_backward embedding embedding_dense_backward empty empty_permuted empty_strided eq
    erf erfc erfinv exp exp2 expand expm1 flip floor floor_divide fmod full full_like gather ge
    gelu gelu_backward grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d
    grid_sampler_3d_backward gt hardswish hardswish_backward hardtanh hardtanh_backward hypot
    index.Tensor index_add index_copy index_put index_reduce index_select isinf isnan le
    leaky_relu leaky_relu_backward lgamma lift_fresh_copy lockstep.attention
    lockstep.attention_backward lockstep.batch_share lockstep.dropout_mask lockstep.fft
    lockstep.grain_fraction lockstep.uniform log log10 log1p log2 logical_and logical_not
    logical_or logical_xor lt masked_scatter masked_scatter_backward max.default max.dim
    max_pool2d_with_indices.default max_pool2d_with_indices_backward.default
    max_pool3d_with_indices.default max_pool3d_with_indices_backward.default maximum
    mean.default mean.dim min.default min.dim minimum mm.default mul
    native_batch_norm_backward.default native_group_norm.default
    native_group_norm_backward.default native_layer_norm.default
    native_layer_norm_backward.default ne neg new_empty_strided nll_loss2d_backward.default
    nll_loss2d_forward.default nll_loss_backward.default nll_loss_forward.default nonzero_static
    permute polygamma pow prod.default prod.dim_int reciprocal reflection_pad1d.default
    reflection_pad1d_backward.default reflection_pad2d.default reflection_pad2d_backward.default
    reflection_pad3d.default reflection_pad3d_backward.default relu remainder repeat
    replication_pad1d.default replication_pad1d_backward.default replication_pad2d.default
    replication_pad2d_backward.default replication_pad3d.default
    replication_pad3d_backward.default round.default rsqrt scalar_tensor scatter scatter_add
    scatter_reduce select select_backward select_scatter sigmoid sigmoid_backward sign silu
    silu_backward sin sinh slice slice_backward slice_scatter softplus softplus_backward
    sort.default sort.stable special_erfcx split_with_sizes sqrt squeeze sub sum.default
    sum.dim_IntList tan tanh tanh_backward threshold_backward topk tril tril_indices triu
    triu_indices trunc unfold unsqueeze upsample_bicubic2d.default
    upsample_bicubic2d_backward.default upsample_bilinear2d.default
    upsample_bilinear2d_backward.default upsample_linear1d.default
    upsample_linear1d_backward.default upsample_nearest1d.default
    upsample_nearest1d_backward.default upsample_nearest2d.default
    upsample_nearest2d_backward.default upsample_nearest3d.default
    upsample_nearest3d_backward.default upsample_trilinear3d.default
    upsample_trilinear3d_backward.default var.correction var_mean.correction view.default
    where.self
"""

SUPPORTED_OPS = frozenset(_NAMES.split())
