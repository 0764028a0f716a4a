"""`Report`: the results, with the ways to store and show them."""

from os import PathLike
from typing import TYPE_CHECKING, Any

from lightning_gendim.display import tables
from lightning_gendim.results.records import ClassResult, LayerResult, ReportData
from lightning_gendim.storage import formats, loading

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

# Pickled reports name their rows' classes in this module too.
__all__ = ["ClassResult", "LayerResult", "Report", "load_history"]


class Report(ReportData):
    """One pass over one held-out loader. docs/report.md says what each field means."""

    def to_dict(self) -> dict[str, Any]:
        """Plain values with a format version, as `save` writes them."""
        return formats.encode_report(self)

    def save(self, path: str | PathLike[str]) -> None:
        formats.save_report(self, path)

    @staticmethod
    def load(path: str | PathLike[str]) -> "Report":
        """A saved report, or the first loader's latest in a history, log folder or checkpoint."""
        return loading.latest(load_history(path))[0]

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row a layer, indexed by name. Needs pandas."""
        return tables.dataframe(self)

    def plot(self) -> "Figure":
        """Each quantity against depth, with the bound split into its terms."""
        from lightning_gendim.display.plots import depth_figure  # matplotlib is slow to import

        return depth_figure(self)

    def __repr__(self) -> str:
        return tables.as_text(self)

    def _repr_html_(self) -> str:
        return tables.as_html(self)


def as_report(data: ReportData) -> Report:
    return Report(**vars(data))


def load_history(path: str | PathLike[str]) -> list[Report]:
    """Every report of one run, from its log folder, its JSON file or a checkpoint."""
    return [as_report(data) for data in loading.read_one_run(path)]
