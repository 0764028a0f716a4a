import copy
import math
from itertools import pairwise

import numpy as np
import ot
import pytest
import skdim
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from torch import nn

from lightning_gendim import LayerResult, LossConstants, Report
from lightning_gendim.capture.sampling import position_keys
from lightning_gendim.losses import LOSSES
from tests.helpers import (
    FIELDS,
    analyzed,
    assert_same_numbers,
    blobs,
    digit_classifier,
    digits,
    loader,
    mlp,
    validated,
)
from tests.networks import Apply


def labels_for(loss, y):
    one_hot = np.eye(10)[y]
    if loss == "binary_cross_entropy":
        return np.maximum(one_hot, np.roll(one_hot, 1, axis=1))
    return 3 * one_hot + y[:, None] if loss == "mse" else one_hot


@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy", "mse", "none"])
def test_equation_one_recomputed_in_numpy(loss):
    net, (x, y) = digit_classifier(), (t[600:] for t in digits())
    labels = labels_for(loss, y.numpy())
    n, kept, delta, epsilon, rho = len(x), 500, 0.1, 0.5, 0.3
    report = validated(
        net,
        loader(x, y if loss == "cross_entropy" else torch.tensor(labels).float()),
        lambda module, batch: module(batch[0]).mean(),
        loss=loss,
        max_samples=kept,
        delta=delta,
        rate_epsilon=epsilon,
        bayes_lipschitz_ratio=rho,
    )

    (w1, b1), (w2, b2), (w3, b3) = (
        (m.weight.detach().double().numpy(), m.bias.detach().double().numpy()) for m in net[::2]
    )
    hidden = np.maximum(x.numpy() @ w1.T + b1, 0)
    u = np.maximum(hidden @ w2.T + b2, 0) @ w3.T + b3
    sample = np.argsort(position_keys(np.arange(n), 0))[:kept]
    z, kept_labels, m = hidden[sample], labels[sample], kept // 2
    distances = cdist(z, z)
    s = max(skdim.id.MLE().fit(z).dimension_, 2) + epsilon
    rate = ot.emd2([], [], distances[:m, m:].copy()) * m ** (1 / s) * n ** (-1 / s)
    deviation = math.sqrt(math.log(2 * 3 / delta) / (2 * n))
    lipschitz = np.linalg.norm(w2, 2) * np.linalg.norm(w3, 2)
    geometry = lipschitz * (rate + distances.max() * deviation)
    np.fill_diagonal(distances, np.inf)
    noise = np.abs(kept_labels - kept_labels[distances.argmin(1)]).sum(1).mean()
    m_f, m_star, diameter = {
        "cross_entropy": (math.sqrt(2), np.ptp(u, axis=1).max() / 2, 2),
        "binary_cross_entropy": (1 / math.sqrt(10), np.abs(u).max() / 10, 10),
        "mse": (
            2 * np.linalg.norm(u - labels, axis=1).max() / 10,
            2 * np.abs(u - labels).max() / 10,
            cdist(kept_labels, kept_labels, "cityblock").max(),
        ),
        "none": (1, 0, 0),
    }[loss]
    bound = (m_f + rho * m_star) * geometry + m_star * (2 * noise + diameter * deviation)

    assert (report.n, report.n_kept) == (n, kept)
    assert report["net.1"].geometry == pytest.approx(geometry, rel=1e-5)
    assert report["net.1"].bound == pytest.approx(bound, rel=1e-5)
    assert sum(report.terms("net.1").values()) == pytest.approx(bound, rel=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_constants_cover_autograd(name):
    loss = LOSSES[name]
    u = (5 * torch.randn(300, 4)).requires_grad_()
    y, other = (F.one_hot(torch.randint(4, (300,)), 4).float() for _ in range(2))
    (gradient,) = torch.autograd.grad(loss.value(u, y).sum(), u)
    assert (gradient.norm(dim=1) <= loss.prediction_gradient(u, y) + 1e-5).all()
    slope = torch.maximum(loss.label_gradient(u, y), loss.label_gradient(u, other))
    change = (loss.value(u, y) - loss.value(u, other)).abs()
    assert (change <= slope * (y - other).abs().sum(1) + 1e-4).all()


def test_custom_loss_constants():
    plain = analyzed()
    report = analyzed(loss=LossConstants(3, 0.5, 2))
    row, deviation = plain["1"], math.sqrt(math.log(6 / 0.05) / 400)
    expected = 3 * row.geometry + 0.5 * (2 * row.label_noise + 2 * deviation)
    assert report["1"].bound == pytest.approx(expected)
    assert (report.error, report.certified_loss) == (plain.error, None)


seeds = st.integers(0, 10_000)


@given(seeds, st.floats(-3, 3), st.floats(-100, 100))
def test_shifting_rotating_and_scaling_an_embedding(seed, exponent, shift):
    net, scale = mlp(8, 6, 3, seed=seed).double(), 10**exponent
    rotation = torch.linalg.qr(torch.randn(6, 6).double()).Q
    forth, back = nn.Linear(6, 6).double(), nn.Linear(6, 6).double()
    forth.weight.data, forth.bias.data = scale * rotation, torch.full((6,), shift).double()
    back.weight.data = rotation.T / scale
    back.bias.data = -back.weight.data @ forth.bias.data
    report = analyzed(nn.Sequential(net[0], forth, back, net[1:]), layers=["0", "1"])
    before, after = report["0"], report["1"]
    factors = {"wasserstein": scale, "diameter": scale, "lipschitz": 1 / scale}
    for field in FIELDS:
        expected = getattr(before, field) * factors.get(field, 1)
        assert getattr(after, field) == pytest.approx(expected, rel=1e-6)


@given(seeds, st.lists(st.integers(4, 20), min_size=1, max_size=5))
def test_lipschitz_times_w1_never_rises_with_depth(seed, widths):
    net = mlp(8, *widths, 3, seed=seed).double()
    report = analyzed(net, layers=["*"], lipschitz="spectral", transport="exact")
    products = [row.lipschitz * row.wasserstein for row in report.layers]
    assert all(later <= earlier * (1 + 1e-9) for earlier, later in pairwise(products))


@given(seeds, st.floats(-3, 3))
def test_rescaling_a_relu_layer_leaves_its_bound(seed, exponent):
    net = mlp(seed=seed).double()
    rescaled = copy.deepcopy(net)
    for parameter in rescaled[0].parameters():
        parameter.data *= 10**exponent
    rescaled[2].weight.data /= 10**exponent
    assert_same_numbers(analyzed(net), analyzed(rescaled), 1e-6, ["bound"])


def test_the_empirical_constant_is_the_largest_ratio_and_under_the_spectral_one():
    net, (x, _) = mlp(), blobs()
    row = analyzed(net, lipschitz="empirical")["1"]
    with torch.no_grad():
        ratios = torch.pdist(net(x)) / torch.pdist(net[:2](x))
    assert row.lipschitz == pytest.approx(float(ratios.max()), rel=1e-4)
    assert row.lipschitz < row.lipschitz_spectral
    assert row.lipschitz_method == "empirical"


def test_an_unknown_operation_is_named():
    net = nn.Sequential(*mlp()[:2], Apply(torch.erf), *mlp()[2:])
    automatic = analyzed(net, layers=["1", "4"])
    assert {row.lipschitz_method for row in automatic.layers} == {"empirical"}
    assert automatic["4"].lipschitz_spectral is not None
    row = analyzed(net, layers=["1"], lipschitz="spectral")["1"]
    assert (row.lipschitz, row.bound) == (None, None)
    assert "`erf`" in " ".join(row.notes)


def test_sinkhorn_rows_bracket_the_exact_ones():
    exact, sinkhorn = (analyzed(transport=method, splits=3) for method in ("exact", "sinkhorn"))
    for truth, row in zip(exact.layers, sinkhorn.layers, strict=True):
        assert (
            row.wasserstein_lower
            <= truth.wasserstein
            <= row.wasserstein
            <= 1.02 * truth.wasserstein
        )
    assert exact["1"].wasserstein != analyzed()["1"].wasserstein


def report_of(*rows):
    return Report("analyze", 0, 0, 0, 100, 100, 50, rows)


def test_best_layers_skip_what_they_must_and_prefer_depth():
    report = report_of(
        LayerResult("dead", bound=0.1, label_noise=0.0, collapsed=True),
        LayerResult("a", bound=2.0, label_noise=0.10, label_noise_stderr=0.02),
        LayerResult("b", bound=2.0, label_noise=0.115),
        LayerResult("missing"),
        LayerResult("head", bound=1.0, label_noise=0.2, aliases_output=True),
        LayerResult("output", bound=1.0, label_noise=0.2),
    )
    assert (report.best_layer, report.best_hidden_layer) == ("output", "b")
    assert report.best_probe_layer == "b"
    empty = report_of(LayerResult("output"))
    assert (empty.best_layer, empty.best_hidden_layer, empty.best_probe_layer) == (None,) * 3


def test_the_head_is_an_alias_of_the_output():
    report = analyzed(layers=["3", "4"])
    assert report["4"].aliases_output
    assert report.best_hidden_layer == "3"


def test_a_forecast_predicts_w1_at_four_times_the_sample():
    x = torch.randn(2000, 5)
    net = nn.Sequential(nn.Linear(5, 5))
    small, large = (analyzed(net, loader(z), splits=8) for z in (x[:500], x))
    forecast = small.forecast(2000)
    assert forecast["output"].wasserstein == pytest.approx(large["output"].wasserstein, rel=0.1)
    assert forecast.min_bound == pytest.approx(large.min_bound, rel=0.1)
    assert small.forecast(500) == small
    assert forecast.forecast(500).min_bound == pytest.approx(small.min_bound)
    with pytest.raises(ValueError, match="integer"):
        small.forecast(0)
