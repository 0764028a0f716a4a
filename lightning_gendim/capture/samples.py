"""`Samples`: the vectors that a pass has kept of each layer."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_gendim.capture.sampling import EXAMPLE_BITS
from lightning_gendim.losses import DECISIONS
from lightning_gendim.outcomes.numbering import Indices
from lightning_gendim.outcomes.table import Outcomes

LABELS, LABELLED, SAMPLE_LOSSES = ("labels",), ("labelled",), ("losses",)
"""Keys of the columns that are no layer; a tuple cannot be mistaken for a layer's name."""
BATCH_CLASSES = ("batch classes",)
"""The class that the batch gives each sample, or -1, whatever the step scores."""
INPUTS = ("inputs",)
"""The model's input, where it is compared with the training data's."""


def coarse(layer: str) -> tuple[str, str]:
    """The key of the column that holds a layer's maps, averaged down to a small grid."""
    return "coarse", layer


@dataclass(frozen=True)
class LayerInfo:
    """What is known about a layer beside its vectors."""

    width: int = 0
    rounding: float = 0.0
    unmasked: bool = False
    """Whether tokens were pooled with no padding mask."""
    pooled: bool = False
    problem: str = ""
    sees_labels: bool = False


@dataclass(frozen=True)
class Samples:
    """The kept samples, as one column for each layer and each label term."""

    outcomes: Outcomes
    """Of all examples, of which these are a sample."""
    keys: Indices
    """Of the kept samples, slot by slot."""
    columns: dict[object, Tensor]
    layers: dict[str, LayerInfo]
    lined_up: bool = True
    """Whether the kept samples have the labels that the outcomes are about."""
    by_position: bool = False
    """Whether an example may have several kept samples."""
    label_width: int = 1
    has_inputs: bool = False

    @cached_property
    def order(self) -> Tensor:
        """The slots in a random order that is the same for any batching, example by example."""
        if self.by_position:
            return torch.from_numpy(np.lexsort((self.keys, self.keys % 2**EXAMPLE_BITS)))
        return torch.from_numpy(np.argsort(self.keys))

    @cached_property
    def groups(self) -> Tensor | None:
        """In that order, a number for each sample's example; None if no two share one."""
        if not self.by_position:
            return None
        examples, groups = np.unique(np.sort(self.keys % 2**EXAMPLE_BITS), return_inverse=True)
        if len(examples) == len(groups):
            return None
        return torch.from_numpy(groups)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, column: object) -> Tensor:
        return self.take(column, slice(None))

    def take(self, column: object, members: Tensor | slice) -> Tensor:
        """A copy of some of the samples, by their places in that order."""
        stored = self.columns[column]
        return stored.index_select(0, self.order[members].to(stored.device))

    @property
    def has_labels(self) -> bool:
        return self.outcomes.is_scored and self.lined_up and self.outcomes.loss != DECISIONS

    @property
    def captured_layers(self) -> list[str]:
        return [name for name, info in self.layers.items() if not info.problem]

    @property
    def input_column(self) -> object | None:
        """The input, or for token ids and the like the first layer, which is nearest to it."""
        if self.has_inputs:
            return INPUTS
        return next(iter(self.captured_layers[:-1]), None)
