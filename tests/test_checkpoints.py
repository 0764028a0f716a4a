import dataclasses
import io
import json

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_gendim import GeneralizationMonitor, Report, load_history
from lightning_gendim.storage.formats import encode_state, without_classes
from tests.helpers import ROOT, Wrapped, all_notes, analyzed, fit, loader, mlp

FIXTURES = ROOT / "tests/fixtures"


def test_the_history_goes_on_after_a_resume():
    first = GeneralizationMonitor(per_class=True, train_data="trainer")
    fit(first, max_epochs=2).save_checkpoint("run.ckpt")
    state = torch.load("run.ckpt", weights_only=True)["callbacks"][first.state_key]
    assert json.loads(json.dumps(state)) == state
    second = GeneralizationMonitor(every_n_validations=5)
    fit(second, max_epochs=4, ckpt_path="run.ckpt")
    assert second.history[:2] == [without_classes(report) for report in first.history]
    assert [report.epoch for report in second.history] == [0, 1, 2]
    assert second.report.certificate_delta == pytest.approx(0.05 / 12)


def test_testing_the_best_checkpoint_does_not_cut_the_history(tmp_path):
    monitor, saver = GeneralizationMonitor(), ModelCheckpoint(tmp_path, monitor="gendim/min_bound")
    runner = fit(monitor, saver, max_epochs=4, enable_checkpointing=True)
    assert "epoch=3" not in saver.best_model_path
    runner.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    assert [report.stage for report in monitor.history] == ["fit"] * 4 + ["test"]


def test_a_validation_cut_short_is_noted():
    class Interrupted(Wrapped):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 3:
                raise InterruptedError
            super().validation_step(batch, batch_idx)

    with pytest.raises(InterruptedError):
        fit(
            GeneralizationMonitor(),
            OnExceptionCheckpoint(".", "middle"),
            module=Interrupted(),
            val_check_interval=4,
            enable_checkpointing=True,
        )
    monitor = GeneralizationMonitor()
    fit(monitor, max_epochs=2, val_check_interval=4, ckpt_path="middle.ckpt")
    assert "cut short" in all_notes(monitor.history[0])
    assert monitor.history[0].n < monitor.report.n == 200
    assert "cut short" not in all_notes(monitor.report)


def test_a_thousand_validations_of_eight_rows_stay_under_two_megabytes():
    options = {"per_class": True, "train_data": loader(), "reduce": lambda z: z}
    report = analyzed(mlp(8, *[32] * 7, 3), **options)
    assert len(report.layers) == 8
    report.save("report.json")
    history = [dataclasses.replace(Report.load("report.json"), epoch=t) for t in range(1000)]
    file = io.BytesIO()
    torch.save(encode_state(history, 1000), file)
    assert file.tell() < 2_000_000


def test_a_newer_format_is_refused_before_training():
    monitor = GeneralizationMonitor()
    fit(monitor).save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt", weights_only=True)
    checkpoint["callbacks"][monitor.state_key]["version"] = 2
    torch.save(checkpoint, "run.ckpt")
    with pytest.raises(ValueError, match=r"version 2, newer.*upgrade"):
        fit(GeneralizationMonitor(), max_epochs=2, ckpt_path="run.ckpt")


def contains(whole, part):
    """Later releases may add fields, but must keep every stored one."""
    if isinstance(part, dict):
        return all(contains(whole[key], value) for key, value in part.items() if key != "version")
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def test_stored_version_1_opens_whole():
    stored = json.loads((FIXTURES / "history-v1.json").read_text())["reports"]
    history = load_history(FIXTURES / "history-v1.json")
    assert contains([report.to_dict() for report in history], stored)
    assert Report.load(FIXTURES / "report-v1.json") == history[-1]
    monitor = GeneralizationMonitor()
    fit(monitor, max_epochs=3, ckpt_path=FIXTURES / "checkpoint-v1.ckpt")
    assert monitor.history[:2] == list(map(without_classes, history))
    assert monitor.report.certificate_delta == pytest.approx(0.05 / 12)
