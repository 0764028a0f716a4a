"""What the release promised: names, signatures, fields, keys, columns and pickles.

A later release may add to each of these, after what is there.
"""

import csv
import dataclasses
import importlib
import inspect
import json
import pickle

import pytest

from lightning_gendim import GeneralizationMonitor, Report
from lightning_gendim.cli import main
from tests.helpers import ROOT, fit, loader

FIXTURES = ROOT / "tests/fixtures"
MODULES = ("lightning_gendim", "lightning_gendim.functional", "lightning_gendim.metrics")


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name} {p.default!r}" for p in found]


def interface():
    """The parameters of every public function, class and method, and each class's members."""
    signatures, members = {}, {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            members[path] = []
            if inspect.ismodule(value) or name == "GeneralizationWarning":
                continue
            signatures[path] = parameters(value)
            bases = getattr(value, "__mro__", ())
            ours = [base for base in bases if base.__module__.startswith("lightning_gendim")]
            members[path] = sorted({key for base in ours for key in vars(base) if key[0] != "_"})
            for key in members[path]:
                if inspect.isfunction(getattr(value, key)):
                    signatures[f"{path}.{key}"] = parameters(getattr(value, key))
    return signatures, members


def logged_keys():
    monitor = GeneralizationMonitor(train_data=loader(), per_class=True)
    runner = fit(monitor, val=[loader(), loader()])
    keys = set(runner.callback_metrics)
    runner.test(runner.lightning_module, loader(), verbose=False)
    return sorted(key for key in keys | set(runner.callback_metrics) if key.startswith("gendim"))


@pytest.fixture(scope="module")
def released():
    return json.loads((FIXTURES / "interface-v1.json").read_text())


def test_names_and_members_stay(released):
    _, members = interface()
    for path, names in released["members"].items():
        assert set(names) <= set(members[path]), path


def test_parameters_stay_in_their_order_and_new_ones_are_optional(released):
    signatures, _ = interface()
    for path, old in released["signatures"].items():
        old, new = ([p for p in both if "VAR_" not in p] for both in (old, signatures[path]))
        assert new[: len(old)] == old, path
        assert not [p for p in new[len(old) :] if "inspect._empty" in p], path


@pytest.mark.trains_on_held_out_data
def test_logged_keys_stay(released):
    assert set(released["keys"]) <= set(logged_keys())


def test_csv_columns_stay_in_their_places(released, capsys):
    assert main(["show", str(FIXTURES / "history-v1.json"), "--all", "--csv"]) == 0
    rows = list(csv.reader(capsys.readouterr().out.splitlines()))
    assert [row[1 : len(released["csv"][0]) + 1] for row in rows] == released["csv"]
    frame = Report.load(FIXTURES / "report-v1.json").to_dataframe()
    assert list(frame.columns[: len(released["frame"])]) == released["frame"]


def test_a_pickled_report_opens_whole():
    report = pickle.loads((FIXTURES / "report-v1.pickle").read_bytes())
    stored = Report.load(FIXTURES / "report-v1.json")
    assert type(report) is Report
    assert report == stored == pickle.loads(pickle.dumps(report))
    assert (str(report), report.to_dict()) == (str(stored), stored.to_dict())
    assert dataclasses.replace(report, epoch=7).forecast(800).n == 800
