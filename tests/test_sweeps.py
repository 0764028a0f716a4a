import csv
import json
import shutil
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger

from lightning_gendim import GeneralizationMonitor, dashboard, runs_dataframe
from lightning_gendim.cli import main
from tests import made_up
from tests.helpers import ROOT, Wrapped, blobs, fit, loader, one_warning


@pytest.fixture
def sweep():
    """Each learning rate's history. The better run is at its best before its last epoch."""
    histories = {
        1e-4: made_up.history(error=[0.6, 0.5], train_loss=0.28, gap=0.02),
        3e-2: made_up.history(error=[0.1, 0.15], train_loss=[0.25, 0.2], gap=[0.05, 0.1]),
    }
    for version, (rate, history) in enumerate(histories.items()):
        made_up.save_run(f"logs/version_{version}", history, rate=rate, note="the same")
    return histories


def test_compare_ranks_runs_at_their_best_epoch_with_what_differs(sweep, capsys):
    assert main(["compare", "logs"]) == 0
    heading, first, second, *_ = capsys.readouterr().out.splitlines()
    best = sweep[3e-2][0]
    assert heading.split()[:3] == ["run", "rate", "epoch"]
    expected = ["version_1", "0.03", str(best.epoch), f"{best.error:.1%}"]
    assert first.split()[:6] == [*expected, "63.5%", f"{best.certified_error:.1%}"]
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


class Tuned(Wrapped):
    def __init__(self, rate, note="the same"):
        super().__init__()
        self.save_hyperparameters()


def test_a_leaking_run_comes_last_and_a_released_one_has_its_hparams_file(sweep, capsys):
    with one_warning("leak"):
        settings = {"val": loader(*blobs(seed=1)), "max_epochs": 5, "logger": CSVLogger("logs", "")}
        fit(GeneralizationMonitor(verbose=False), module=Tuned(1e-2), **settings)
    Path("logs/old").mkdir()
    shutil.copy(ROOT / "tests/fixtures/history-v1.json", "logs/old/gendim_history.json")
    Path("logs/old/hparams.yaml").write_text(
        "rate: 0.5\nmodel: !!python/object:a.B {}\n", "utf-8-sig"
    )
    main(["compare", "logs"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[4].split()[:2] == ["version_2", "0.01"]
    assert "(leak)" in lines[4]
    assert [line.split()[1] for line in lines if line.startswith("old")] == ["0.5"]


def test_the_frame_has_a_row_for_each_run_validation_and_layer(sweep):
    frame = runs_dataframe("logs").set_index(["run", "epoch", "layer"])
    report = sweep[3e-2][1]
    row = frame.loc["version_1", 1, "net.3"]
    assert len(frame) == 2 * 2 * 3
    assert (row["bound"], row["error"], row["depth"]) == (report["net.3"].bound, report.error, 1)
    assert row["hyperparameters.rate"] == 0.03
    assert len(runs_dataframe(sweep[1e-4], report)) == 9


@pytest.mark.parametrize("runs", [(), ([],), (None,), (["logs"],)])
def test_what_is_no_run_is_refused(runs):
    with pytest.raises(ValueError, match="expected"):
        dashboard(*runs)
