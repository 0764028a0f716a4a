import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_gendim import GeneralizationMonitor, dashboard, runs_dataframe
from lightning_gendim.cli import main
from tests.helpers import ROOT, Wrapped, blobs, fit, loader, one_warning


class Tuned(Wrapped):
    def __init__(self, rate, note="the same"):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


@pytest.fixture
def sweep():
    monitors = {}
    for rate in (1e-4, 3e-2):
        monitors[rate] = GeneralizationMonitor(train_data="trainer", verbose=False)
        fit(monitors[rate], module=Tuned(rate), max_epochs=2, logger=CSVLogger("logs"))
    return monitors


def test_compare_ranks_runs_at_their_best_epoch_with_what_differs(sweep, capsys):
    assert main(["compare", "logs"]) == 0
    heading, first, second, *_ = capsys.readouterr().out.splitlines()
    best = min(sweep[3e-2].history, key=lambda report: report.certified_error)
    assert heading.split()[:3] == ["run", "rate", "epoch"]
    expected = ["version_1", "0.03", str(best.epoch), f"{best.error:.1%}"]
    assert first.split()[:5] == [*expected, f"{best.certified_error:.1%}"]
    assert second.startswith("version_0")

    main(["compare", "logs", "--json"])
    record = json.loads(capsys.readouterr().out)[0]
    assert (record["rank"], record["hyperparameters"]) == (1, {"rate": "0.03"})
    assert (record["gap"], record["best_layer"]) == (best.gap, best.best_layer)
    main(["compare", "logs", "--csv"])
    line = next(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert (float(line["certified_error"]), line["hyperparameters.rate"]) == (
        best.certified_error,
        "0.03",
    )


def test_a_leaking_run_comes_last_and_a_released_one_has_its_hparams_file(sweep, capsys):
    with one_warning("leak"):
        settings = {"val": loader(*blobs(seed=1)), "max_epochs": 5, "logger": CSVLogger("logs")}
        fit(GeneralizationMonitor(verbose=False), module=Tuned(1e-2), **settings)
    Path("logs/old").mkdir()
    shutil.copy(ROOT / "tests/fixtures/history-v1.json", "logs/old/gendim_history.json")
    Path("logs/old/hparams.yaml").write_text(
        "rate: 0.5\nmodel: !!python/object:a.B {}\n", "utf-8-sig"
    )
    main(["compare", "logs"])
    lines = capsys.readouterr().out.splitlines()
    assert "version_2" in lines[4] and "(leak)" in lines[4]
    assert [line.split()[1] for line in lines if line.startswith("old")] == ["0.5"]


def test_the_frame_has_a_row_for_each_run_validation_and_layer(sweep):
    frame = runs_dataframe("logs").set_index(["run", "epoch", "layer"])
    report = sweep[3e-2].history[1]
    row = frame.loc["version_1", 1, "net.3"]
    assert len(frame) == 2 * 2 * 3
    assert (row["bound"], row["error"], row["depth"]) == (report["net.3"].bound, report.error, 1)
    assert row["hyperparameters.rate"] == 0.03
    assert len(runs_dataframe(sweep[1e-4].history, report)) == 9


@pytest.mark.parametrize("runs", [(), ([],), (None,), (["logs"],)])
def test_what_is_no_run_is_refused(runs):
    with pytest.raises(ValueError, match="expected"):
        dashboard(*runs)
