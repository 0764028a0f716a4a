"""Takes one layer's vectors out of a forward pass, and ends the pass there."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.precision import at_least_float32
from lightning_gendim._support.structures import at, map_tensors
from lightning_gendim.capture.masks import MaskFinder
from lightning_gendim.capture.pixels import Points
from lightning_gendim.capture.reducing import ActivationReader, SampleLocations
from lightning_gendim.outcomes.labels import to_logits
from lightning_gendim.planning.layout import Layout
from lightning_gendim.planning.task import Link
from lightning_gendim.scoring.batches import GraphBatch, expected_examples
from lightning_gendim.tracing.hooks import Call, Observer, Watch
from lightning_gendim.tracing.naming import CallKey


class _StopForward(BaseException):
    """Not an `Exception`, which the model might catch."""


@dataclass(frozen=True)
class Reached:
    """A layer's result, and what is needed to pool it."""

    result: Any
    call: Call | None
    masks: MaskFinder
    batch: Any


class _Stopper(Observer):
    def __init__(self, key: CallKey, masks: MaskFinder, waits_for_a_mask: bool) -> None:
        self.found: tuple[Any, Call] | None = None
        self._key, self._masks, self._waits = key, masks, waits_for_a_mask
        self._masks_before = 0

    def enter(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.found is not None and self._masks.count > self._masks_before:
            raise _StopForward

    def exit(self, call: Call, output: Any) -> None:
        if call.key != self._key:
            return
        if not self._waits:
            self.found = output, call
            raise _StopForward
        self.found = map_tensors(output, lambda _, tensor: tensor.clone()), call
        self._masks_before = self._masks.count


def run_until(
    key: CallKey,
    modules: Mapping[str, nn.Module],
    wrapped: frozenset[str],
    forward: Callable[[], object],
    batch: Any,
    waits_for_a_mask: bool,
) -> Reached:
    """`modules` are the one in `key`, and those that may reveal padding."""
    masks = MaskFinder(batch)
    stopper = _Stopper(key, masks, waits_for_a_mask)
    watch = Watch(modules, wrapped, [masks, stopper])
    try:
        with suppress(_StopForward):
            forward()
    finally:
        watch.finish()
    if stopper.found is None:
        raise Failure(f"{key[0]!r} did not run on this input")
    return Reached(*stopper.found, masks, batch)


@dataclass(frozen=True)
class Tap:
    """How a layer's result becomes vectors, as it does in a report."""

    layout: Layout
    sequence_first: bool
    link: Link | None = None
    waits_for_a_mask: bool = False
    """Whether only a later module is told which tokens are padding, as after an embedding."""

    def by_example(
        self, reached: Reached, narrow: Callable[[Tensor], Tensor], *, coarse: bool = False
    ) -> Tensor:
        """(examples, width). `narrow` sketches, and `coarse` averages large maps down."""
        graphs, graph_of = None, None
        if self.layout.by_graph:
            graphs = GraphBatch.find(reached.batch)
        if graphs is not None and graphs.index is not None:
            graph_of = at(reached.batch, graphs.index)
        is_single = expected_examples(reached.batch, False, None).count(reached.batch) == 1
        no_points = Points(0, 1, 1, 1, 0)
        reader = ActivationReader(
            lambda _: None, is_single, narrow, no_points, reached.masks, graph_of
        )
        convert = partial(to_logits, link=self.link)
        activation = reader.read(reached.call, reached.result, self.layout, convert)
        if coarse and activation.coarse is not None:
            return activation.coarse
        count = len(activation.values)
        if graphs is not None:
            count = graphs.graphs
        places = SampleLocations(np.arange(count))
        return reader.vectors(activation, self.layout, places, self.sequence_first)[0]

    def by_position(self, reached: Reached, narrow: Callable[[Tensor], Tensor]) -> Tensor:
        """(examples, *grid, width)."""
        tensor, _ = self.layout.batch_first(reached.result, is_single=False)
        if self.layout.token_axis != 1:
            tensor = tensor.movedim(1, -1)
        vectors = to_logits(tensor.flatten(0, -2), self.link)
        vectors = narrow(vectors.to(at_least_float32(vectors.dtype)))
        return torch.unflatten(vectors, 0, tensor.shape[:-1])
