"""A report as a table: plain text, Markdown, HTML, CSV or a data frame."""

import csv
import dataclasses
import html
import io
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from lightning_gendim.results.records import LayerResult, ReportData

if TYPE_CHECKING:
    import pandas

Cells = list[list[str]]
_COLUMNS = {
    "dimension": "dimension",
    "wasserstein": "W1",
    "diameter": "diameter",
    "lipschitz": "Lipschitz",
    "label_noise": "label noise",
    "geometry": "geometry",
    "bound": "bound",
    "gap_bound": "gap bound",
    "train_shift": "shift",
    "train_shift_by_class": "class shift",
}
_RECORD_FIELDS = [f.name for f in dataclasses.fields(LayerResult) if f.name != "classes"]
_HARDEST_CLASSES = 10
_TEXT_WIDTH = 100


def number(value: float | None) -> str:
    """
    >>> number(0.04321), number(1234.5), number(5e12), number(None)
    ('0.0432', '1,234', '5.00e+12', '-')
    """
    if value is None:
        return "-"
    if 100 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:#.3g}".rstrip(".") if value else "0"


def title(report: ReportData) -> str:
    parts = [report.stage]
    if report.stage == "fit":
        parts.append(f"epoch {report.epoch}, step {report.step}")
    if report.dataloader_idx:
        parts.append(f"loader {report.dataloader_idx}")
    return f"{', '.join(parts)}: {report.n:,} held-out samples, {report.n_kept:,} kept"


def marks(report: ReportData) -> dict[str, list[str]]:
    found = defaultdict(list)
    for mark, name in (
        ("best", report.best_layer),
        ("best hidden", report.best_hidden_layer),
        ("best probe", report.best_probe_layer),
    ):
        if name is not None:
            found[name].append(mark)
    return found


def _layer_cells(report: ReportData) -> Cells:
    rows, marked = report.layers, marks(report)
    shown = [k for k in _COLUMNS if k == "bound" or any(getattr(r, k) is not None for r in rows)]
    body = [
        [row.name, *(number(getattr(row, key)) for key in shown), ", ".join(marked[row.name])]
        for row in rows
    ]
    return [["layer", *(_COLUMNS[key] for key in shown), ""], *body]


def _class_section(report: ReportData) -> list[tuple[str, Cells]]:
    classes = report.layers[-1].classes
    if not classes:
        return []
    shown = classes[:_HARDEST_CLASSES]
    body = [
        [str(c.label), str(c.n), *map(number, (c.loss, c.dimension, c.wasserstein, c.radius)), ""]
        for c in shown
    ]
    heading = f"The hardest {len(shown)} of {len(classes)} measured classes, at the output"
    return [(heading, [["class", "kept", "loss", "dimension", "W1", "radius", ""], *body])]


def _best_line(report: ReportData) -> str:
    best = report.best_layer
    if best is None:
        return "Best layer: none has a bound."
    others = [
        (r.bound, r.name) for r in report.layers if r.bound and not r.collapsed and r.name != best
    ]
    margin = ""
    if others and report.min_bound:
        bound, name = min(others)
        ratio = bound / report.min_bound
        margin = (
            f" ({name} is {f'{ratio - 1:.1%}' if ratio < 2 else f'{number(ratio)} times'} higher)"
        )
    hidden, probe = report.best_hidden_layer or "none", report.best_probe_layer or "none"
    return f"Best layer: {best}{margin}. Best hidden layer: {hidden}. Best probe layer: {probe}."


def _summary(report: ReportData) -> list[str]:
    lines, delta = [_best_line(report)], f"delta = {report.certificate_delta:.2g}"
    if report.error is not None and report.certified_error is not None:
        lines.append(
            f"Error {report.error:.2%}; certified at most {report.certified_error:.2%} ({delta})."
        )
    if report.held_out_loss is not None:
        line = f"Held-out loss {number(report.held_out_loss)}"
        if report.certified_loss is not None:
            clip, certified = number(report.loss_clip), number(report.certified_loss)
            line += f"; clipped at {clip}, certified at most {certified} ({delta})"
        lines.append(line + ".")
    if report.gap is not None:
        lines.append(
            f"Gap {number(report.gap)} over a training loss of {number(report.train_loss)}."
        )
    if report.gap_score is not None:
        lines.append(
            f"Gap score {number(report.gap_score)}, a heuristic: {report.gap_score_formula}."
        )
    return lines


def _notes(report: ReportData) -> list[str]:
    rows_by_note = defaultdict(list)
    for row in report.layers:
        for note in row.notes:
            rows_by_note[note].append(row.name)
    return [
        "bound estimates a loose upper bound on true minus held-out loss. It compares layers; "
        "it is not the gap, and not a number to stop on",
        f"output is the result of {report.output_module or 'the model'}",
        *report.notes,
        *(f"{', '.join(names)}: {note}" for note, names in rows_by_note.items()),
    ]


def _aligned(cells: Cells) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            [row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), row[-1]]
        ).rstrip()
        for row in cells
    ]


def as_text(report: ReportData) -> str:
    lines = [title(report), "", *_aligned(_layer_cells(report)), "", *_summary(report)]
    for heading, cells in _class_section(report):
        lines += ["", heading, *_aligned(cells)]
    wrapper = textwrap.TextWrapper(
        _TEXT_WIDTH, "- ", "  ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join([*lines, "", *map(wrapper.fill, _notes(report))])


def _literal(text: str) -> str:
    """Entities keep `|`, `*`, `_` and `<b>` as text in Markdown."""
    return re.sub(r"[^\w\s.,:;%()+=/'-]|_", lambda match: f"&#{ord(match[0])};", text)


def _markdown_table(cells: Cells) -> str:
    """A code block: in a real table TensorBoard breaks numbers across lines."""
    return "\n".join(f"    {line}" for line in _aligned(cells))


def as_markdown(report: ReportData) -> str:
    blocks = [f"**{title(report)}**", _markdown_table(_layer_cells(report))]
    blocks.append("  \n".join(map(_literal, _summary(report))))
    for heading, cells in _class_section(report):
        blocks += [f"**{heading}**", _markdown_table(cells)]
    return "\n\n".join([*blocks, "\n".join(f"- {_literal(note)}" for note in _notes(report))])


def _wrapped(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)


def _html_table(heading: str, cells: Cells) -> str:
    body = "".join(f"<tr>{_wrapped('td', row)}</tr>" for row in cells[1:])
    head = f"<thead><tr>{_wrapped('th', cells[0])}</tr></thead>"
    return f"<p>{_wrapped('b', [heading])}</p><table>{head}<tbody>{body}</tbody></table>"


def as_html(report: ReportData) -> str:
    parts = [_html_table(title(report), _layer_cells(report)), _wrapped("p", _summary(report))]
    parts += [_html_table(heading, cells) for heading, cells in _class_section(report)]
    return f"<div>{''.join(parts)}<ul>{_wrapped('li', _notes(report))}</ul></div>"


def _record(row: LayerResult) -> dict[str, Any]:
    return {name: getattr(row, name) for name in _RECORD_FIELDS} | {"notes": "; ".join(row.notes)}


def dataframe(report: ReportData) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_dataframe() needs pandas: pip install pandas") from error
    numeric = {f.name: float for f in dataclasses.fields(LayerResult) if f.type == float | None}
    return pandas.DataFrame(map(_record, report.layers)).astype(numeric).set_index("name")


def as_csv(runs: Iterable[tuple[str, Sequence[ReportData]]]) -> str:
    """One line for each layer of each report."""
    shared = ["stage", "dataloader_idx", "epoch", "step", "n", "error", "certified_error"]
    shared += ["certified_loss", "gap", "gap_score"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["run", *shared, *_RECORD_FIELDS, "marks"])
    for source, reports in runs:
        for report in reports:
            marked, common = marks(report), [getattr(report, name) for name in shared]
            for row in report.layers:
                values = [source, *common, *_record(row).values(), ", ".join(marked[row.name])]
                writer.writerow(map(_no_formula, values))
    return text.getvalue()


def _no_formula(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running the text."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
