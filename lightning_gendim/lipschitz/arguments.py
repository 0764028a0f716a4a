"""The calls that the rules hold for. An argument that is not listed here leaves no constant."""

from lightning_gendim.lipschitz.step import unbounded
from lightning_gendim.tracing.graph import Node, Weight
from lightning_gendim.tracing.operations import (
    CASTS,
    CLAMPS,
    CONVOLUTIONS,
    DROPOUTS,
    REARRANGEMENTS,
    RESHAPES,
    TRANSPOSED_CONVOLUTIONS,
    names,
)

# Their arguments only say which values go where, and their rules read that off the shapes.
_ANY_ARGUMENTS = (
    CASTS
    | RESHAPES
    | REARRANGEMENTS
    | names("expand expand_as repeat tile cat stack sum mean amax amin max min")
)


def _pools(*patterns: str) -> frozenset[str]:
    return frozenset(pattern.format(axes) for pattern in patterns for axes in (1, 2, 3))


# What may follow the input, in order. Those after `*` are known as keywords only.
_SIGNATURES = {
    DROPOUTS: "p training inplace",
    CLAMPS: "min max",
    CONVOLUTIONS: "weight bias stride padding dilation groups",
    TRANSPOSED_CONVOLUTIONS: "weight bias stride padding output_padding groups dilation",
    _pools("max_pool{}d", "max_pool{}d_with_indices"): (
        "kernel_size stride padding dilation ceil_mode return_indices"
    ),
    _pools("adaptive_max_pool{}d", "adaptive_avg_pool{}d"): "output_size return_indices",
    _pools("avg_pool{}d"): (
        "kernel_size stride padding ceil_mode count_include_pad divisor_override"
    ),
    names("add sub"): "other * alpha",
    names("mul maximum minimum"): "other",
    names("div"): "other * rounding_mode",
    names("matmul"): "other * mat2",
    names("addmm"): "mat1 mat2 * beta alpha",
    names("linear"): "weight bias",
    names("batch_norm"): "running_mean running_var weight bias training momentum eps",
    names("instance_norm"): "running_mean running_var weight bias use_input_stats momentum eps",
    names("layer_norm"): "normalized_shape weight bias eps cudnn_enable",
    names("group_norm"): "num_groups weight bias eps cudnn_enabled",
    names("rms_norm"): "normalized_shape weight eps",
    names("normalize"): "p dim eps",
    names("softmax log_softmax"): "dim dtype * axis _stacklevel",
    names("elu celu"): "alpha",
    names("leaky_relu"): "negative_slope",
    names("prelu"): "weight",
    names("gelu"): "* approximate",
    names("hardtanh"): "min_val max_val",
    names("softshrink"): "lambd",
    names("softplus"): "beta threshold",
    names("threshold"): "threshold value",
    names("masked_fill"): "mask value",
    names("getitem"): "index",
    names("pad"): "pad mode value",
    names("interpolate"): "size scale_factor mode align_corners recompute_scale_factor antialias",
}
_KNOWN = {op: signature for ops, signature in _SIGNATURES.items() for op in ops}


def check_arguments(node: Node) -> None:
    """Refuse a call that its rule would misread."""
    arguments = (node, *node.parents, *node.args, *node.kwargs.values())
    if any(isinstance(value, Node | Weight) and value.dtype.is_complex for value in arguments):
        raise unbounded(node, "has no rule for complex values")
    if not node.dtype.is_floating_point or node.dtype.itemsize == 1:
        raise unbounded(node, "returns indices, or rounds to integers or to 8 bits")
    if node.op in _ANY_ARGUMENTS:
        return
    known = f"input {_KNOWN.get(node.op, '')} * inplace out".split()
    if len(node.args) > known.index("*"):
        raise unbounded(node, f"has no rule for a call with {len(node.args)} arguments")
    for keyword in node.kwargs:
        if keyword not in known:
            raise unbounded(node, f"has no rule for its argument `{keyword}`")
