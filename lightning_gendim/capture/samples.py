"""What a pass over a loader leaves: the kept samples, and sums over all that were seen."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_gendim._support.structures import KeyPath
from lightning_gendim.capture.example_log import ExampleLog
from lightning_gendim.capture.sampling import EXAMPLE_BITS, Indices
from lightning_gendim.capture.totals import Totals
from lightning_gendim.losses import DECISIONS

LABELS, LABELLED, SAMPLE_LOSSES = ("labels",), ("labelled",), ("losses",)
"""Keys of the columns that are no layer; a tuple cannot be mistaken for a layer's name."""
BATCH_CLASSES = ("batch classes",)
"""The class that the batch gives each sample, or -1, whatever the step scores."""
INPUTS = ("inputs",)
"""The model's input, where it is compared with the training data's."""


def coarse(row: str) -> tuple[str, str]:
    """The key of the column that holds a row's maps, averaged down to a small grid."""
    return "coarse", row


@dataclass(frozen=True)
class LayerInfo:
    """What is known about a row beside its vectors."""

    width: int = 0
    rounding: float = 0.0
    unmasked: bool = False
    """Whether tokens were pooled with no padding mask."""
    pooled: bool = False
    problem: str = ""
    sees_labels: bool = False


@dataclass(frozen=True)
class Samples:
    """The kept samples of `n`, as one column for each row and each label term."""

    n: int
    keys: Indices
    """Of the kept samples, slot by slot."""
    columns: dict[object, Tensor]
    layers: dict[str, LayerInfo]
    loss: str = "none"
    totals: Totals = field(default_factory=Totals)
    loss_clip: float | None = None
    label_problem: str = ""
    checksum: tuple[float, ...] | None = None
    """Of all outputs, unless a sampler is known to have split the data among the ranks."""
    lined_up: bool = True
    """Whether the kept samples have the labels that `totals` are about."""
    by_position: bool = False
    """Whether an example may have several kept samples."""
    has_positions: bool = False
    """Whether an example has several labels."""
    label_width: int = 1
    skipped_batches: int = 0
    other_task: str = ""
    """Why the labels turned out not to be the model's own, so that only the probes use them."""
    fingerprints: ExampleLog | None = None
    input_paths: tuple[KeyPath, ...] = ()
    """The batch's tensors that those fingerprints are of."""
    decisions: ExampleLog | None = None
    has_inputs: bool = False

    def unscored(self, reason: str) -> "Samples":
        unscored = replace(self, loss="none", totals=Totals(), label_problem="", decisions=None)
        return replace(unscored, other_task=reason)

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
    def is_scored(self) -> bool:
        return self.loss != "none" and not self.label_problem

    @property
    def has_labels(self) -> bool:
        return self.is_scored and self.lined_up and self.loss != DECISIONS

    @property
    def has_losses(self) -> bool:
        return self.is_scored and self.loss != DECISIONS and self.totals.labelled > 0

    @property
    def captured_layers(self) -> list[str]:
        return [name for name, info in self.layers.items() if not info.problem]

    @property
    def input_column(self) -> object | None:
        """The input, or for token ids and the like the first row, which is nearest to it."""
        if self.has_inputs:
            return INPUTS
        return next(iter(self.captured_layers[:-1]), None)

    def labelled_mean_loss(self) -> float:
        return self.totals.loss / self.totals.weight
