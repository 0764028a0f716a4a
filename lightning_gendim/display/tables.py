"""A report as a table: plain text, Markdown, HTML, CSV or a data frame."""

import csv
import dataclasses
import html
import io
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_gendim.results import quantities
from lightning_gendim.results.quantities import Display, Quantity
from lightning_gendim.results.records import LayerResult, ReportData

if TYPE_CHECKING:
    import pandas

_RECORD_FIELDS = [f.name for f in dataclasses.fields(LayerResult) if f.name != "classes"]
_HARDEST_CLASSES = 10
_TEXT_WIDTH = 100


class _Text(NamedTuple):
    """A heading or a sentence, and the tooltip that it has in HTML."""

    text: str
    tooltip: str = ""


class _Table(NamedTuple):
    """A table's title and cells. The first column holds names, and the last one marks."""

    title: str
    headings: list[_Text]
    rows: list[list[str]]


def number(value: float | None) -> str:
    """
    >>> number(0.04321), number(1234.5), number(5e12), number(None)
    ('0.0432', '1,234', '5.00e+12', '-')
    """
    if value is None:
        return "-"
    if 100 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    if value == 0:
        return "0"
    return f"{value:#.3g}".rstrip(".")


def _formatted(quantity: Quantity, result: object) -> str:
    """The quantity's value in a report, a layer's result or a class's."""
    value = getattr(result, quantity.name)
    if value is None or quantity.number_format is None:
        return number(value)
    return format(value, quantity.number_format)


def title(report: ReportData) -> str:
    parts = [report.stage]
    if report.stage == "fit":
        parts.append(f"epoch {report.epoch}, step {report.step}")
    if report.dataloader_idx:
        parts.append(f"loader {report.dataloader_idx}")
    counts = f"{report.n:,} held-out samples"
    if report.n_positions is not None:
        counts = f"{report.n:,} held-out examples with {report.n_positions:,} labelled positions"
    return f"{', '.join(parts)}: {counts}, {report.n_kept:,} kept"


def marks(report: ReportData) -> dict[str, list[str]]:
    """For each layer's name, what it is best at."""
    found = defaultdict(list)
    for field, mark in quantities.BEST_LAYERS.items():
        name = getattr(report, field)
        if name is not None:
            found[name].append(mark)
    return found


def _headings(columns: Iterable[Quantity]) -> list[_Text]:
    return [_Text(quantity.heading, quantity.explanation) for quantity in columns]


def _layer_table(report: ReportData) -> _Table:
    columns = []
    for quantity in quantities.of_layers(Display.TABLE):
        measured = any(getattr(row, quantity.name) is not None for row in report.layers)
        if measured or quantity.name == "bound":
            columns.append(quantity)
    marked = marks(report)
    rows = [
        [row.name, *(_formatted(column, row) for column in columns), ", ".join(marked[row.name])]
        for row in report.layers
    ]
    return _Table(title(report), [_Text("layer"), *_headings(columns), _Text("")], rows)


def _class_table(report: ReportData) -> _Table | None:
    classes, columns = report.layers[-1].classes, quantities.CLASS_QUANTITIES
    if not classes:
        return None
    rows = [
        [str(result.label), str(result.n), *(_formatted(column, result) for column in columns), ""]
        for result in classes[:_HARDEST_CLASSES]
    ]
    return _Table(
        f"The hardest {len(rows)} of {len(classes)} measured classes, at the output",
        [_Text("class"), _Text("kept"), *_headings(columns), _Text("")],
        rows,
    )


def _runner_up(report: ReportData) -> str:
    """How far the second least bound is above the least, to follow the best layer's name."""
    best, least = report.best_layer, report.min_bound
    others = [
        (row.bound, row.name)
        for row in report.layers
        if row.bound and not row.collapsed and row.name != best
    ]
    if not others or not least:
        return ""
    bound, name = min(others)
    ratio = bound / least
    if ratio < 2:
        return f" ({name} is {ratio - 1:.1%} higher)"
    return f" ({name} is {number(ratio)} times higher)"


def _best_line(report: ReportData) -> str:
    if report.best_layer is None:
        return "Best layer: none has a bound."
    return (
        f"Best layer: {report.best_layer}{_runner_up(report)}. "
        f"Best hidden layer: {report.best_hidden_layer or 'none'}. "
        f"Best probe layer: {report.best_probe_layer or 'none'}."
    )


def _summary(report: ReportData) -> list[_Text]:
    """The lines under the table, about the whole model."""
    by_name = {quantity.name: quantity for quantity in quantities.of_model()}
    shown = {name: _formatted(quantity, report) for name, quantity in by_name.items()}
    delta = f"delta = {report.certificate_delta:.2g}"
    lines = []

    def add(text: str, *about: str) -> None:
        tooltip = " ".join(f"{by_name[name].title}: {by_name[name].explanation}" for name in about)
        lines.append(_Text(text, tooltip))

    add(_best_line(report), "min_bound")
    if report.example_error is not None:
        text = f"Error {shown['error']} of positions, {shown['example_error']} by example; "
        text += f"the latter certified at most {shown['certified_error']} ({delta})."
        add(text, "error", "example_error", "certified_error")
    elif report.error is not None and report.certified_error is not None:
        text = f"Error {shown['error']}; certified at most {shown['certified_error']} ({delta})."
        add(text, "error", "certified_error")
    if report.held_out_loss is not None:
        text = f"Held-out loss {shown['held_out_loss']}"
        if report.certified_loss is None:
            add(f"{text}.", "held_out_loss")
        else:
            text += f"; clipped at {number(report.loss_clip)}"
            if report.n_positions is not None:
                text += " and averaged by example"
            text += f", certified at most {shown['certified_loss']} ({delta})."
            add(text, "held_out_loss", "certified_loss")
    if report.gap is not None:
        text = f"Gap {shown['gap']} over a training loss of {shown['train_loss']}."
        add(text, "gap", "train_loss")
    if report.gap_score is not None:
        text = f"Gap score {shown['gap_score']}, a heuristic: {report.gap_score_formula}."
        add(text, "gap_score")
    for quantity in quantities.of_model(Display.TABLE):
        if getattr(report, quantity.name) is not None:
            add(f"{quantity.title} {shown[quantity.name]}.", quantity.name)
    return lines


def _listed(names: list[str], report: ReportData) -> str:
    if len(names) == len(report.layers) > 3:
        return "every row"
    return ", ".join(names)


def _notes(report: ReportData) -> list[str]:
    rows_by_note = defaultdict(list)
    for row in report.layers:
        for note in row.notes:
            rows_by_note[note].append(row.name)
    subject = f"output is the result of {report.output_module or 'the model'}"
    if report.predictor is not None:
        subject = f"the predictor is {report.predictor}"
    return [
        "bound estimates a loose upper bound on true minus held-out loss. It compares layers; "
        "it is not the gap, and not a number to stop on",
        subject,
        *report.notes,
        *(f"{_listed(names, report)}: {note}" for note, names in rows_by_note.items()),
    ]


def _aligned(table: _Table) -> list[str]:
    cells = [[heading.text for heading in table.headings], *table.rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            [row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), row[-1]]
        ).rstrip()
        for row in cells
    ]


def as_text(report: ReportData) -> str:
    lines = [title(report), "", *_aligned(_layer_table(report)), ""]
    lines += [line.text for line in _summary(report)]
    classes = _class_table(report)
    if classes is not None:
        lines += ["", classes.title, *_aligned(classes)]
    wrapper = textwrap.TextWrapper(
        _TEXT_WIDTH, "- ", "  ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join([*lines, "", *map(wrapper.fill, _notes(report))])


def _literal(text: str) -> str:
    """Entities keep `|`, `*`, `_` and `<b>` as text in Markdown."""
    return re.sub(r"[^\w\s.,:;%()+=/'-]|_", lambda match: f"&#{ord(match[0])};", text)


def _markdown_table(table: _Table) -> str:
    """A code block: in a real table TensorBoard breaks numbers across lines."""
    return f"**{table.title}**\n\n" + "\n".join(f"    {line}" for line in _aligned(table))


def as_markdown(report: ReportData) -> str:
    blocks = [_markdown_table(_layer_table(report))]
    blocks.append("  \n".join(_literal(line.text) for line in _summary(report)))
    classes = _class_table(report)
    if classes is not None:
        blocks.append(_markdown_table(classes))
    return "\n\n".join([*blocks, "\n".join(f"- {_literal(note)}" for note in _notes(report))])


def _element(tag: str, text: str, tooltip: str = "") -> str:
    if tooltip:
        return f'<{tag} title="{html.escape(tooltip)}">{html.escape(text)}</{tag}>'
    return f"<{tag}>{html.escape(text)}</{tag}>"


def _elements(tag: str, texts: Iterable[str]) -> str:
    return "".join(_element(tag, text) for text in texts)


def _html_table(table: _Table) -> str:
    head = "".join(_element("th", heading.text, heading.tooltip) for heading in table.headings)
    body = "".join(f"<tr>{_elements('td', row)}</tr>" for row in table.rows)
    return (
        f"<p>{_element('b', table.title)}</p>"
        f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    )


def as_html(report: ReportData) -> str:
    parts = [_html_table(_layer_table(report))]
    parts += [_element("p", line.text, line.tooltip) for line in _summary(report)]
    classes = _class_table(report)
    if classes is not None:
        parts.append(_html_table(classes))
    return f"<div>{''.join(parts)}<ul>{_elements('li', _notes(report))}</ul></div>"


def _record(row: LayerResult) -> dict[str, Any]:
    return {name: getattr(row, name) for name in _RECORD_FIELDS} | {"notes": "; ".join(row.notes)}


def dataframe(report: ReportData) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_dataframe() needs pandas: pip install pandas") from error
    numeric = {f.name: float for f in dataclasses.fields(LayerResult) if f.type == float | None}
    return pandas.DataFrame(map(_record, report.layers)).astype(numeric).set_index("name")


def _split_after(names: list[str], last: str) -> tuple[list[str], list[str]]:
    end = names.index(last) + 1
    return names[:end], names[end:]


def as_csv(runs: Iterable[tuple[str, Sequence[ReportData]]]) -> str:
    """One line for each layer of each report."""
    report_fields = ["stage", "dataloader_idx", "epoch", "step", "n"]
    report_fields += [quantity.name for quantity in quantities.of_model(Display.CSV)]
    # Scripts may read the first release's columns by position, so later ones follow them all.
    first_of_report, later_of_report = _split_after(report_fields, "gap_score")
    first_of_row, later_of_row = _split_after(_RECORD_FIELDS, "notes")
    columns = ["run", *first_of_report, *first_of_row, "marks", *later_of_report, *later_of_row]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    for source, reports in runs:
        for report in reports:
            marked = marks(report)
            shared = {"run": source} | {name: getattr(report, name) for name in report_fields}
            for row in report.layers:
                values = shared | _record(row) | {"marks": ", ".join(marked[row.name])}
                writer.writerow(_no_formula(values[column]) for column in columns)
    return text.getvalue()


def _no_formula(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running the text."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value
