import json
import os
import subprocess
import sys

import pytest

from lightning_gendim import GeneralizationMonitor
from lightning_gendim.functional import intrinsic_dimension
from lightning_gendim.metrics import IntrinsicDimension
from lightning_gendim.storage.formats import decode
from tests.distributed_runs import odd_loader
from tests.helpers import (
    FIELDS,
    ROOT,
    all_notes,
    analyzed,
    assert_same_numbers,
    blobs,
    fit,
    trainer,
)

LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {**os.environ, **LOOPBACK, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, ROOT / "tests/distributed_runs.py", folder]
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


def shared_report(ranks, name):
    assert ranks[0][name] == ranks[1][name]
    return decode(ranks[0][name])[0]


def test_two_ranks_give_the_single_process_numbers(ranks):
    together, alone = shared_report(ranks, "fit"), shared_report(ranks, "alone")
    assert together.n == 201
    assert_same_numbers(together, alone, 1e-5, [*FIELDS, "gap_bound", "train_shift_by_class"])
    assert (together.gap, together.gap_score) == pytest.approx((alone.gap, alone.gap_score), 1e-4)
    assert [c.n for c in together.layers[0].classes] == [c.n for c in alone.layers[0].classes]
    expected = analyzed(data=odd_loader(), lipschitz="jacobian")
    assert_same_numbers(shared_report(ranks, "jacobian"), expected)


def test_the_layers_are_shared_out(ranks):
    assert [rank["measured"] for rank in ranks] == [["net.1", "output"], ["net.3"]]


def test_a_rank_without_batches(ranks):
    assert shared_report(ranks, "no batches").n == 200
    assert ranks[1]["empty loader"] is None
    assert "not every rank takes part" in all_notes(decode(ranks[0]["empty loader"])[0])


def test_an_unsplit_loader_is_counted_once(ranks):
    report = shared_report(ranks, "unsplit")
    assert (report.n, report.error) == (200, analyzed().error)


def test_a_repeated_batch_of_padding_is_dropped(ranks):
    report = shared_report(ranks, "whole batches")
    assert (report.n, report.error) == (200, analyzed().error)


def test_a_failure_on_one_rank(ranks):
    assert shared_report(ranks, "preparing fails").n == 101
    report = shared_report(ranks, "capture fails")
    assert report.n == 101
    assert "rank 1's samples are left out: ZeroDivisionError" in all_notes(report)
    report = shared_report(ranks, "measuring fails")
    assert [row.bound is None for row in report.layers] == [False, True, False]
    assert shared_report(ranks, "sending fails").best_layer is None


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
def test_sharded_models_use_their_full_weights(ranks, kind):
    report = shared_report(ranks, kind)
    assert report["1"].lipschitz_method == "spectral"
    assert_same_numbers(report, analyzed())


def test_metrics_over_ranks(ranks):
    x, alone = blobs()[0], IntrinsicDimension(max_samples=50)
    alone.update(x)
    expected = [float(alone.compute()), intrinsic_dimension(x)]
    assert ranks[0]["metrics"] == ranks[1]["metrics"] == pytest.approx(expected)


def test_the_report_returns_from_spawned_processes(monkeypatch):
    for name, value in {**LOOPBACK, "MASTER_PORT": ""}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MASTER_PORT")
    monitor, spawn = GeneralizationMonitor(), {"strategy": "ddp_spawn", "devices": 2}
    module = fit(monitor, val=odd_loader(), max_epochs=2, **spawn).lightning_module
    trainer(monitor, **spawn).test(module, odd_loader(), verbose=False)
    assert [report.stage for report in monitor.history] == ["fit", "fit", "test"]
    assert_same_numbers(monitor.report, analyzed(module, odd_loader()))
