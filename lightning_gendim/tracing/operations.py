"""Names of torch operations, and the kinds that the recorder and the rules tell apart."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_gendim._support import private

_OPERATOR_MODULE = type(torch.ops.aten.add).__module__


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


DROPOUTS = names(
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout"
)
CASTS = names("to type type_as float double half bfloat16 cpu cuda")
RESHAPES = names(
    "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze "
    "contiguous clone detach data requires_grad"
)
CONVOLUTIONS = names("conv1d conv2d conv3d")
TRANSPOSED_CONVOLUTIONS = names("conv_transpose1d conv_transpose2d conv_transpose3d")
# Their constants are finite, but set by an epsilon, and so large that they say nothing.
NORMALIZERS = names("layer_norm group_norm rms_norm instance_norm normalize")

CLAMPS = names("clamp clip clamp_min clamp_max")
LINKS = names("softmax log_softmax sigmoid")
SAME_VALUES = CASTS | RESHAPES | DROPOUTS

INTEGER_CASTS = names("long int bool")
PERMUTATIONS = names("permute transpose t T mT swapaxes swapdims movedim moveaxis")
PICKS = names(
    "getitem index_select masked_select narrow select split chunk unbind tensor_split"
) | {private.PACK_SEQUENCE}
REARRANGEMENTS = PERMUTATIONS | names(
    "flip roll narrow select chunk split unbind tensor_split "
    "pixel_shuffle pixel_unshuffle channel_shuffle"
)
JOINS = names("cat stack vstack")
MOVES = PERMUTATIONS | PICKS | JOINS
"""Every value of the result is one of the first argument's."""
COPIES = names("expand repeat tile repeat_interleave flip roll gather pad pad_sequence")
"""Like `MOVES`, but values may repeat, and padding may be added."""
LOSS_CALLS = {
    **dict.fromkeys(names("cross_entropy nll_loss"), "cross_entropy"),
    **dict.fromkeys(
        names("binary_cross_entropy binary_cross_entropy_with_logits"), "binary_cross_entropy"
    ),
    **dict.fromkeys(names("mse_loss l1_loss smooth_l1_loss huber_loss"), "mse"),
}
OTHER_SCORINGS = names("kl_div ranking")
"""They take a prediction and labels, but say less about the task than a loss or an accuracy."""
ROBUST_LOSSES = names("l1_loss smooth_l1_loss huber_loss")
MASKINGS = names("mul and where masked_fill setitem dot matmul einsum index_add scatter_add")
MEETINGS = MASKINGS | names("sub add eq ne gather getitem")
"""Operations that can combine labels or a mask with what the model computed."""

RETURNS_INPUT_UNCHANGED = SAME_VALUES | INTEGER_CASTS
SECOND_ARGUMENT_IS_A_TEMPLATE = names("to type_as view_as reshape_as expand_as")
TEMPLATE_ONLY = names("zeros_like ones_like full_like new_zeros new_ones new_full")
# Custom kernels write their results into these, and the recorder does not see that.
UNINITIALIZED = names("empty empty_like empty_strided new_empty new_empty_strided")
WRITES_FIRST_ARGUMENT = names("setitem set")
WRITING_OPERATORS = WRITES_FIRST_ARGUMENT | names(
    "iadd isub imul idiv itruediv ifloordiv imod ipow"
)
RANDOM = names("rand randn randint randperm rand_like randn_like randint_like")
ESCAPES = names(
    "item tolist numpy data_ptr array dlpack bool float int index equal allclose "
    "is_nonzero contains"
)
# These turn token ids into features.
FEATURE_MAKERS = CONVOLUTIONS | names("embedding embedding_bag linear lstm gru rnn_tanh rnn_relu")
MIXING = FEATURE_MAKERS | TRANSPOSED_CONVOLUTIONS | names("attention matmul addmm einsum")

_SYNONYMS = {
    **dict.fromkeys(("iadd", "radd"), "add"),
    **dict.fromkeys(("isub", "rsub", "subtract"), "sub"),
    **dict.fromkeys(("imul", "rmul", "multiply"), "mul"),
    **dict.fromkeys(("idiv", "truediv", "itruediv", "divide", "true_divide"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("mm", "bmm"), "matmul"),
    **dict.fromkeys(("iand", "logical_and", "bitwise_and"), "and"),
    private.THRESHOLD: "threshold",
}


def is_operator(func: Callable[..., Any]) -> bool:
    """Whether it comes from `torch.ops`, as custom operators do."""
    return type(func).__module__ == _OPERATOR_MODULE


def operation_name(func: Callable[..., Any]) -> str:
    """One name for a function, its method, its operator and their in-place forms."""
    name: str = getattr(func, "__name__", repr(func))
    if name == "__get__":  # a property such as `x.T`
        name = getattr(func, "__self__").__name__  # noqa: B009
    # These share a name with an operation that has a rule, but not its arguments.
    if func is torch.batch_norm or func is torch.instance_norm:
        return f"torch.{name}"
    if is_operator(func):
        return str(func)
    if name.endswith("__"):
        name = name.strip("_")
    name = name.removesuffix("_")
    return _SYNONYMS.get(name, name)
