"""Generated networks that write in place, through views, in every autograd mode."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.lipschitz.oracles import constant, top
from tests.networks import Apply

MODES = [torch.no_grad, torch.inference_mode]
VIEWS = {
    "whole": lambda t: t,
    "slice": lambda t: t[:, 1:3],
    "slice of a slice": lambda t: t[:, 1:][:, :2],
    "flat": lambda t: t.view(-1),
    "transposed": lambda t: t.T,
    "chunk": lambda t: t.chunk(2, 1)[1],
    "detached": lambda t: t.detach(),
    "data": lambda t: t.data,
}
WRITES = {
    "add_": lambda to, value: to.add_(value, alpha=30),
    "operator": lambda to, value: to.__isub__(30 * value),
    "copy_": lambda to, value: to.copy_(30 * value),
    "setitem": lambda to, value: to.__setitem__(..., 30 * value),
    "out": lambda to, value: torch.mul(value, 30, out=to),
    "foreach": lambda to, value: torch._foreach_add_([to], [30 * value]),
    "aten": lambda to, value: torch.ops.aten.add_.Tensor(to, 30 * value),
    "scale": lambda to, value: to.mul_(30),
    "activation": lambda to, value: F.leaky_relu(to, 30.0, inplace=True),
}
TARGETS = ["constant", "template", "activation", "buffer"]


class Writer(nn.Module):
    """Writes through one view of a tensor, and reads through another that was made before."""

    def __init__(self, target, view, write):
        super().__init__()
        self.target, self.view, self.write = target, VIEWS[view], WRITES[write]
        self.register_buffer("scratch", torch.zeros(1, 4))
        self.alias = self.scratch[:]

    def forward(self, x):
        if self.target == "buffer":
            written, read = self.scratch.zero_(), self.alias
        else:
            makers = {"constant": lambda: torch.ones(1, 4), "template": lambda: x.new_ones(1, 4)}
            written = makers.get(self.target, x.clone)()
            read = written[:]
        self.write(self.view(written), self.view(x.clone()))
        return x + read


def largest_stretch(tail):
    """By differences: autograd does not see a write through `data` or `detach`."""
    with torch.no_grad():
        x = torch.randn(12, 1, 4)
        y = torch.cat([tail(sample.clone()) for sample in x])
    return float((torch.pdist(y) / torch.pdist(x[:, 0])).max())


def bound_in(mode, tail):
    with mode():
        return constant(tail, torch.randn(1, 4))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("write", WRITES)
def test_every_write_through_every_view(write, mode):
    for target in TARGETS:
        for view in VIEWS:
            tail = Writer(target, view, write)
            assert largest_stretch(tail) <= bound_in(mode, tail) * 1.0001, (target, view)


WRITERS = st.builds(Writer, *(st.sampled_from(list(kind)) for kind in (TARGETS, VIEWS, WRITES)))
PLAIN = st.sampled_from(
    [
        nn.Linear(4, 4),
        nn.LeakyReLU(3.0, inplace=True),
        Apply(lambda x: x.clone().mul_(3).add_(x)),
        Apply(lambda x: x.view(2, 2).T.reshape(1, 4).tanh_()),
        Apply(lambda x: torch.zeros(1, 4).add_(x, alpha=3)),
        Apply(lambda x: torch.mul(x, 3, out=torch.zeros(1, 4))),
    ]
)


@settings(max_examples=60)
@given(st.lists(PLAIN | WRITERS, min_size=1, max_size=4), st.sampled_from(MODES))
def test_generated_networks_with_writes_are_never_under_a_stretch(stages, mode):
    tail = nn.Sequential(*stages)
    bound = bound_in(mode, tail)
    assert largest_stretch(tail) <= bound * 1.0001
    assert bound < math.inf or any(isinstance(stage, Writer) for stage in stages)


@torch.library.custom_op("gendim_tests::fill", mutates_args=["target"])
def fill(source: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(30 * source)


def filled_by_a_custom_operator(x):
    target = torch.zeros(1, 4)
    fill(x, target)
    return x + target


def dropped_through_a_view(x):
    x = x.clone()
    F.dropout(x[:, :3], 0.5, training=True, inplace=True)
    return x


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("function", [filled_by_a_custom_operator, dropped_through_a_view])
def test_writes_that_look_like_none(function, mode):
    assert bound_in(mode, Apply(function)) == math.inf


@pytest.mark.parametrize("mode", MODES)
def test_a_weight_counts_as_it_was_before_a_write_by_out(mode):
    def shrink_after_use(x, linear):
        y = linear(x)
        torch.mul(linear.weight, 0.01, out=linear.weight)
        return y

    linear = nn.Linear(4, 4)
    expected = top(linear.weight)
    assert bound_in(mode, Apply(shrink_after_use, linear)) == pytest.approx(expected)
