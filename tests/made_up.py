"""Made-up reports, for testing what only reads them. No network is trained.

By default they are those of a healthy classifier of three classes, with no finding. Any field can
be set by keyword, and nothing is measured: a `bound` does not follow from the layer's other fields.
"""

import json
from pathlib import Path

from lightning_gendim import ClassResult, LayerResult, LossConstants, Report, Suspect

CLASSES = (
    ClassResult(label=1, n=73, dimension=5.4, wasserstein=2.9, radius=3.2, loss=0.38),
    ClassResult(label=2, n=70, dimension=5.9, wasserstein=2.3, radius=2.8, loss=0.36),
    ClassResult(label=0, n=57, dimension=5.6, wasserstein=2.6, radius=2.9, loss=0.14),
)
SUSPECTS = (
    Suspect("mislabeled", index=3, label=1, predicted=0, score=0.99),
    Suspect("mislabeled", index=17, label=2, predicted=1, score=0.8),
)


def layer(name="output", depth=0, **fields):
    """The measurements shrink with `depth`, so that layers differ and the deepest is the best.

    >>> layer("net.1", bound=2.0).bound
    2.0
    """
    scale = 1 / (1 + depth / 7)
    defaults = {
        "dimension": 6 * scale,
        "wasserstein": 2.5 * scale,
        "wasserstein_lower": 2.5 * scale,
        "diameter": 13 * scale,
        "lipschitz": 3 * scale,
        "lipschitz_method": "spectral",
        "lipschitz_spectral": 3 * scale,
        "label_noise": 0.3 * scale,
        "label_noise_stderr": 0.03,
        "geometry": 12 * scale,
        "bound": 19 * scale,
        "width": 16,
        "probe_error": 0.1 + 0.05 * scale,
        "certified_probe_error": 0.2 + 0.05 * scale,
        "effective_rank": 9 * scale,
    }
    return LayerResult(name, **defaults | fields)


def report(*layers, **fields):
    """Each of `layers` is a name or a `layer(...)`. An "output" is added unless it is the last.

    >>> list(report("encoder", layer("head", collapsed=True), error=0.5))
    ['encoder', 'head', 'output']
    """
    rows = [
        layer(row, depth) if isinstance(row, str) else row
        for depth, row in enumerate(layers or ("net.1", "net.3"))
    ]
    if rows[-1].name != "output":
        rows.append(layer("output", len(rows)))
    n, error = fields.get("n", 200), fields.get("error", 0.1)
    defaults = {
        "stage": "analyze",
        "dataloader_idx": 0,
        "epoch": 0,
        "step": 0,
        "n": n,
        "n_kept": n,
        "n_labeled": n,
        "transport_size": n // 2,
        "layers": tuple(rows),
        "loss": "cross_entropy",
        "loss_constants": LossConstants(2**0.5, 4.5, 2),
        "error": error,
        "certified_error": None if error is None else min(error + 0.05, 1.0),
        "held_out_loss": 0.3,
        "held_out_loss_stderr": 0.03,
        "certified_loss": 0.6,
        "loss_clip": 3.4,
        "baseline_error": None if error is None else 0.635,
        "baseline_loss": 1.09,
    }
    return Report(**defaults | fields)


def detailed_report(**fields):
    """With what `train_data` and `per_class=True` add, and with suspects."""
    extra = {"gap_bound": 9.8, "train_shift": 1.02, "train_shift_by_class": 0.97, "probe_gap": 0.01}
    rows = (
        layer(name, depth, classes=CLASSES, **extra)
        for depth, name in enumerate(["net.1", "net.3", "output"])
    )
    defaults = {"train_loss": 0.25, "gap": 0.05, "classes_skipped": 0, "suspects": SUSPECTS}
    return report(*rows, **defaults | fields)


def history(*layers, epochs=3, **fields):
    """A fit's reports. A list gives a field's value at each epoch, and so the number of epochs.

    >>> [(r.epoch, r.error, r.n) for r in history(error=[0.3, 0.2], n=50)]
    [(0, 0.3, 50), (1, 0.2, 50)]
    """
    changing = {name: values for name, values in fields.items() if isinstance(values, list)}
    (epochs,) = {len(values) for values in changing.values()} or {epochs}
    reports = []
    for epoch in range(epochs):
        moment = {"stage": "fit", "epoch": epoch, "step": 10 * (epoch + 1)}
        now = {name: values[epoch] for name, values in changing.items()}
        reports.append(report(*layers, **moment | fields | now))
    return reports


def save_run(folder, reports, **hyperparameters):
    """Write the history file that a fit leaves in its log folder."""
    document = {
        "format": "lightning_gendim.history",
        "version": 1,
        "hyperparameters": {name: str(value) for name, value in hyperparameters.items()},
        "reports": [report.to_dict() for report in reports],
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "gendim_history.json").write_text(json.dumps(document))
