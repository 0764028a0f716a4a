import numpy as np
import pytest
import torch
from torch import nn

from lightning_gendim import LayerResult, LossConstants
from tests import made_up
from tests.helpers import analyzed, loader


def test_best_layers_skip_what_they_must_and_prefer_depth():
    report = made_up.report(
        LayerResult("dead", bound=0.1, label_noise=0.0, collapsed=True),
        LayerResult("a", bound=2.0, label_noise=0.10, label_noise_stderr=0.02),
        LayerResult("b", bound=2.0, label_noise=0.115),
        LayerResult("missing"),
        LayerResult("head", bound=1.0, label_noise=0.2, aliases_output=True),
        LayerResult("output", bound=1.0, label_noise=0.2),
    )
    assert (report.best_layer, report.best_hidden_layer) == ("output", "b")
    assert report.best_probe_layer == "b"
    empty = made_up.report(LayerResult("output"))
    assert (empty.best_layer, empty.best_hidden_layer, empty.best_probe_layer) == (None,) * 3


def test_the_head_is_an_alias_of_the_output():
    report = analyzed(layers=["3", "4"])
    assert report["4"].aliases_output
    assert report.best_hidden_layer == "3"


def test_a_forecast_predicts_w1_at_four_times_the_sample():
    x = torch.randn(2000, 5)
    net = nn.Sequential(nn.Linear(5, 5))
    small, large = (analyzed(net, loader(z), splits=8) for z in (x[:500], x))
    assert None not in (small.min_bound, large.min_bound)
    forecast = small.forecast(2000)
    assert forecast["output"].wasserstein == pytest.approx(large["output"].wasserstein, rel=0.1)
    assert forecast.min_bound == pytest.approx(large.min_bound, rel=0.1)
    assert small.forecast(500) == small
    assert forecast.forecast(500).min_bound == pytest.approx(small.min_bound)
    with pytest.raises(ValueError, match="integer"):
        small.forecast(0)


def test_a_report_is_searched_and_iterated_by_name():
    report = made_up.report()
    assert [report[name] for name in report] == list(report.layers)
    assert "output" in report and "absent" not in report and 0 not in report


def test_loss_constants_take_any_finite_real_number():
    constants = LossConstants(np.float32(0.5), np.int64(2), np.float16(1))
    assert [(type(v), v) for v in vars(constants).values()] == [(float, v) for v in (0.5, 2, 1)]
    for wrong in (np.float32("inf"), np.float32("nan"), np.int8(-1), 10**400, 1j, "1"):
        with pytest.raises(ValueError, match="finite number"):
            LossConstants(wrong, 0)
