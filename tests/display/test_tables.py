import csv
import dataclasses
import io
import re
from collections import OrderedDict
from xml.etree import ElementTree

from tensorboard.plugin_util import markdown_to_safe_html
from torch import nn

from lightning_gendim.display import frames, plots, tables
from tests.helpers import analyzed

AWKWARD = ["a|b", "*c*", "<b>d", "=SUM(1)", "__e__", "$f^$"]


def test_awkward_layer_names_stay_text():
    net = nn.Sequential(OrderedDict((name, nn.Linear(8, 8)) for name in [*AWKWARD, "head"]))
    report = analyzed(net, layers=AWKWARD)
    rows = ElementTree.fromstring(report._repr_html_()).iter("tr")
    assert [row[0].text for row in rows] == ["layer", *AWKWARD, "output"]
    noted = dataclasses.replace(report, notes=(" ".join(AWKWARD),))
    served = markdown_to_safe_html(tables.as_markdown(noted)).replace("<br>", "")
    page = ElementTree.fromstring(f"<div>{served}</div>")
    assert [line.split()[0] for line in page.find("pre/code").text.splitlines()][1:-1] == AWKWARD
    assert " ".join(AWKWARD) in [item.text for item in page.iter("li")]
    records = csv.DictReader(io.StringIO(frames.as_csv([("run", [report])])))
    assert [record["name"] for record in records][:4] == ["a|b", "*c*", "<b>d", "'=SUM(1)"]
    assert plots.pixels(report.plot()).std() > 0


def test_the_table_the_frame_and_the_plot():
    report = analyzed()
    text = str(report)
    assert re.search(rf"^output .* {tables.number(report.min_bound)}  best", text, re.M)
    assert re.search(r"Best layer: output \(3 is [\d.]+% higher\)", text)
    assert text.isascii()
    frame = report.to_dataframe()
    assert frame.loc["3", "bound"] == report["3"].bound
    assert frame["gap_bound"].isna().all()
    figure = report.plot()
    assert list(figure.axes[1].lines[0].get_xdata()) == list(frame["dimension"])
    assert figure._repr_png_().startswith(b"\x89PNG")
