"""The keys that a report is logged under."""

import math
from dataclasses import dataclass

from lightning_gendim.results.records import ReportData

_ROW_FIELDS = (
    *("dimension", "wasserstein", "diameter", "lipschitz", "lipschitz_spectral", "label_noise"),
    *("geometry", "bound", "gap_bound", "train_shift", "train_shift_by_class"),
)
_MODEL_FIELDS = (
    *("min_bound", "error", "certified_error", "held_out_loss", "certified_loss"),
    *("train_loss", "gap", "gap_score"),
)
_BEST_LAYERS = ("best_layer", "best_hidden_layer", "best_probe_layer")
_ALSO_AS_LOG10 = ("bound", "gap_bound", "min_bound", "lipschitz", "lipschitz_spectral")
_LARGEST_FLOAT32 = 3.4e38


@dataclass(frozen=True)
class Keys:
    prefix: str
    suffix: str

    @classmethod
    def of(cls, report: ReportData, prefix: str) -> "Keys":
        suffix = f"/dataloader_idx_{report.dataloader_idx}" if report.dataloader_idx else ""
        return cls(f"{prefix}_test" if report.stage == "test" else prefix, suffix)

    def __call__(self, field: str, layer: str | None = None) -> str:
        key = f"{self.prefix}/{field}" if layer is None else f"{self.prefix}_{field}/{layer}"
        return key + self.suffix


def scalars(report: ReportData, prefix: str) -> dict[str, float]:
    """Finite values only. One that overflows float32 appears as its logarithm alone."""
    entries: list[tuple[str, str | None, float | None]] = [
        (field, row.name, getattr(row, field)) for field in _ROW_FIELDS for row in report.layers
    ]
    entries += [(field, None, getattr(report, field)) for field in _MODEL_FIELDS]
    positions = {row.name: float(position) for position, row in enumerate(report.layers)}
    entries += [(field, None, positions.get(getattr(report, field))) for field in _BEST_LAYERS]
    if report.loss_constants is not None and report.loss != "none":
        entries.append(("label_gradient", None, report.loss_constants.label_gradient))
    key, found = Keys.of(report, prefix), {}
    for field, layer, value in entries:
        if value is not None and abs(value) < _LARGEST_FLOAT32:
            found[key(field, layer)] = value
        if value is not None and field in _ALSO_AS_LOG10 and value > 0:
            found[key(f"log10_{field}", layer)] = math.log10(value)
    return found
