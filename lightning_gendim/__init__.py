"""Live generalization monitoring for PyTorch Lightning.

The public names are those below and in the modules `functional`, `metrics` and `huggingface`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_gendim import functional, metrics
    from lightning_gendim._support.faults import GeneralizationWarning
    from lightning_gendim.bound.theorem import LossConstants
    from lightning_gendim.callback import GeneralizationMonitor
    from lightning_gendim.display.two_runs import ClassChange, Comparison
    from lightning_gendim.findings.diagnosis import diagnose
    from lightning_gendim.findings.finding import Finding
    from lightning_gendim.loop import Monitor
    from lightning_gendim.probing.features import features
    from lightning_gendim.probing.fitting import fit_probe
    from lightning_gendim.probing.label_errors import LabelErrors, find_label_errors
    from lightning_gendim.probing.probe import Probe
    from lightning_gendim.report import ClassResult, LayerResult, Report, load_history
    from lightning_gendim.results.examples import ClassError, Suspect, UnlabeledResult
    from lightning_gendim.standalone import analyze
    from lightning_gendim.sweeps import (
        Dashboard,
        compare,
        dashboard,
        examples_dataframe,
        runs_dataframe,
    )

__all__ = [
    "ClassChange",
    "ClassError",
    "ClassResult",
    "Comparison",
    "Dashboard",
    "Finding",
    "GeneralizationMonitor",
    "GeneralizationWarning",
    "LabelErrors",
    "LayerResult",
    "LossConstants",
    "Monitor",
    "Probe",
    "Report",
    "Suspect",
    "UnlabeledResult",
    "analyze",
    "compare",
    "dashboard",
    "diagnose",
    "examples_dataframe",
    "features",
    "find_label_errors",
    "fit_probe",
    "functional",
    "load_history",
    "metrics",
    "runs_dataframe",
]

# Imported on first use, so that reading a stored report does not wait for torch.
_HOMES = {
    "ClassChange": "display.two_runs",
    "ClassError": "results.examples",
    "ClassResult": "report",
    "Comparison": "display.two_runs",
    "Dashboard": "sweeps",
    "Finding": "findings.finding",
    "GeneralizationMonitor": "callback",
    "GeneralizationWarning": "_support.faults",
    "LabelErrors": "probing.label_errors",
    "LayerResult": "report",
    "LossConstants": "bound.theorem",
    "Monitor": "loop",
    "Probe": "probing.probe",
    "Report": "report",
    "Suspect": "results.examples",
    "UnlabeledResult": "results.examples",
    "analyze": "standalone",
    "compare": "sweeps",
    "dashboard": "sweeps",
    "diagnose": "findings.diagnosis",
    "examples_dataframe": "sweeps",
    "features": "probing.features",
    "find_label_errors": "probing.label_errors",
    "fit_probe": "probing.fitting",
    "load_history": "report",
    "runs_dataframe": "sweeps",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return __all__
