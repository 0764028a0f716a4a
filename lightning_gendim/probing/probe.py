"""A model cut at one layer, with a certified linear head."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.structures import leaves
from lightning_gendim.capture.masks import MaskFinder, may_reveal_padding
from lightning_gendim.capture.sketch import Sketcher
from lightning_gendim.geometry.heads import Head
from lightning_gendim.probing.tap import Reached, Tap, run_until
from lightning_gendim.tracing.hooks import parameter_names
from lightning_gendim.tracing.naming import CallKey


@dataclass(frozen=True)
class Cut:
    """Where to end a module's forward pass, and how to make a head's input from the result."""

    key: CallKey | None
    """By the names within that module. None cuts at its input."""
    wrapped: frozenset[str]
    tap: Tap
    seed: int

    def vectors(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        reached, sketch = self._reach(model, args, kwargs), Sketcher(self.seed)
        if self.tap.layout.by_position:
            return self.tap.by_position(reached, sketch)
        return self.tap.by_example(reached, sketch, coarse=True)

    def _reach(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Reached:
        names = parameter_names(model)
        given = dict(enumerate(args)) | dict(zip(names, args, strict=False)) | kwargs
        if self.key is None:
            tensors = [tensor for _, tensor in leaves(given)]
            if not tensors:
                raise Failure("the model was given no tensor")
            largest = max(tensors, key=lambda t: (t.is_floating_point(), t.numel()))
            return Reached(largest, None, MaskFinder(given), given)
        modules = {name: m for name, m in model.named_modules() if may_reveal_padding(m)}
        modules[self.key[0]] = model.get_submodule(self.key[0])
        forward = partial(model, *args, **kwargs)
        return run_until(self.key, modules, self.wrapped, forward, given, self.tap.waits_for_a_mask)


class Probe(nn.Module):
    """A frozen copy of a model that runs as far as one layer, and a linear head on that layer.

    `fit_probe` makes one. Call it with the model's own arguments. It stays in eval mode, and
    `torch.save` stores it wherever it can store the model.

    Attributes:
        layer: The layer's name, as a report shows it.
        error: Its error on the held-out samples that its head was not fitted on.
        certified_error: An upper confidence bound on its true error.
    """

    def __init__(
        self,
        model: nn.Module,
        cut: Cut,
        head: Head,
        layer: str,
        error: float,
        certified_error: float,
    ) -> None:
        super().__init__()
        self.layer, self.error, self.certified_error = layer, error, certified_error
        self._model, self._cut = model.requires_grad_(False), cut
        self._class_count = int(head.classes.max()) + 1
        for name, tensor in vars(head).items():
            self.register_buffer(f"_{name}", tensor)
        self.eval()

    def train(self, mode: bool = True) -> "Probe":
        """Does nothing: dropout or batch statistics would void the certificate."""
        return super().train(False)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Score the classes. The highest score is the prediction; they are not logits.

        Args:
            *args: What the model takes.
            **kwargs: The same.

        Returns:
            Scores of shape (examples, classes), with -inf for a class that the head never saw.
            With a label for each position, (examples, tokens, classes), or (examples, classes,
            *grid) on the layer's own grid.

        Raises:
            ValueError: If the layer does not run, or has another size than the head was fitted on.
        """
        with torch.no_grad():
            vectors = self._cut.vectors(self._model, args, kwargs)
        head = Head(*(self.get_buffer(f"_{name}") for name in Head.__dataclass_fields__))
        if vectors.shape[-1] != len(head.centre):
            raise Failure(
                f"{self.layer!r} has another size on this input than the head was fitted on"
            )
        seen = head.scores(vectors)
        scores = seen.new_full((*seen.shape[:-1], self._class_count), -torch.inf)
        scores[..., head.classes] = seen
        layout = self._cut.tap.layout
        if layout.by_position and layout.token_axis != 1:
            return scores.movedim(-1, 1)
        return scores

    def extra_repr(self) -> str:
        return (
            f"layer={self.layer!r}, error={self.error:.4f}, "
            f"certified_error={self.certified_error:.4f}"
        )
