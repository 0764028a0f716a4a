"""On a CUDA device. `make gpu-check DEVICE=cpu` runs the same code on the CPU."""

import os

import pytest
import torch

from lightning_gendim import GeneralizationMonitor, fit_probe
from lightning_gendim.functional import intrinsic_dimension, wasserstein
from tests.helpers import (
    Wrapped,
    analyzed,
    assert_same_numbers,
    blobs,
    fit,
    loader,
    mlp,
    one_warning,
    trainer,
)
from tests.test_devices import CASES

DEVICE = os.environ.get("GENDIM_TEST_DEVICE", "cuda")
pytestmark = [pytest.mark.cuda] if DEVICE == "cuda" else []


@pytest.mark.filterwarnings("ignore:.*fp16 is not supported on CPU")
@pytest.mark.parametrize("setting", ["32-true", "16-mixed", "bf16-mixed"])
@pytest.mark.parametrize(("make_net", "make_data"), CASES[:3])
@pytest.mark.trains_on_held_out_data
def test_the_device_agrees_with_the_cpu(make_net, make_data, setting):
    net, data = make_net(), loader(*make_data())
    options = {"train_data": data, "unlabeled_data": data, "per_class": True}
    expected, monitor = analyzed(net, data, **options), GeneralizationMonitor(**options)
    runner = trainer(monitor, accelerator=DEVICE, devices=1, precision=setting)
    runner.validate(Wrapped(net), data, verbose=False)
    assert monitor.report.leaked == expected.leaked
    for ours, theirs in zip(monitor.report.layers, expected.layers, strict=True):
        assert ours.wasserstein == pytest.approx(theirs.wasserstein, 0.05)
        assert ours.diameter == pytest.approx(theirs.diameter, 0.05)
        assert None not in (ours.bound, ours.probe_gap, ours.effective_rank)


@pytest.mark.filterwarnings("ignore:.*fp16 is not supported on CPU")
def test_a_mixed_precision_fit_finds_its_leak():
    monitor = GeneralizationMonitor()
    with one_warning("200 of 200 held-out inputs"):
        fit(
            monitor, val=loader(*blobs(seed=1)), accelerator=DEVICE, devices=1, precision="16-mixed"
        )


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_large_samples_under_tf32_and_determinism(precision, monkeypatch):
    net, held = mlp(64, 600, 32, 10), loader(*blobs(1024, 64, 10), batch_size=256)
    options = {"train_data": loader(*blobs(1024, 64, 10, seed=1), batch_size=256), "splits": 2}
    options |= {"unlabeled_data": [2 * blobs(600, 64, 10, seed=2)[0]], "include_input": True}
    expected = analyzed(net, held, **options)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_float32_matmul_precision(precision)
    torch.use_deterministic_algorithms(True)
    try:
        report = analyzed(net.to(DEVICE), held, transport="sinkhorn", **options)
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_float32_matmul_precision("highest")
    assert_same_numbers(report, expected, 0.03, ["dimension", "bound", "train_shift", "gap_bound"])
    ours, theirs = report["input"], expected["input"]  # which the model's own TF32 cannot change
    assert ours.dimension == pytest.approx(theirs.dimension, 1e-4)
    assert ours.wasserstein_lower <= theirs.wasserstein <= ours.wasserstein
    assert None not in (report.gap_score, report.unlabeled[0].estimated_error)


def test_a_probe_runs_on_the_device():
    x, y = blobs()
    probe = fit_probe(mlp().to(DEVICE), loader(), progress=False)
    assert (probe(x.to(DEVICE)).argmax(dim=1).cpu() != y).float().mean() < probe.certified_error


@pytest.mark.cuda
@pytest.mark.parametrize(("make_net", "make_data"), CASES[:2])
@torch.no_grad()
def test_hooks_do_not_synchronise(make_net, make_data):
    net, batch = make_net().cuda().eval(), [tensor.cuda() for tensor in make_data()]

    def forward(model, batch):
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(batch[0])
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert all(row.bound for row in analyzed(net, [batch] * 2, forward_fn=forward).layers)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_tf32_changes_nothing(precision):
    x, y = torch.randn(2, 1024, 64) + 1000
    exact, dimension = wasserstein(x, y).value, intrinsic_dimension(x.double())
    torch.set_float32_matmul_precision(precision)
    try:
        result = wasserstein(x.to(DEVICE), y.to(DEVICE), "sinkhorn")
        assert intrinsic_dimension(x.to(DEVICE)) == pytest.approx(dimension, 1e-4)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert result.converged
    assert result.lower <= exact <= result.upper
