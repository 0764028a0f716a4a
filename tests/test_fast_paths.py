"""The code that only large inputs reach, against independent answers. Nothing is timed."""

from unittest.mock import Mock

import numpy as np
import ot
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import cdist, pdist
from torch import nn

from lightning_gendim.capture.collector import Collector
from lightning_gendim.functional import suffix_lipschitz, wasserstein
from lightning_gendim.geometry import exact as exact_solver
from lightning_gendim.geometry import neighbors, prices
from lightning_gendim.geometry.distances import self_distances
from lightning_gendim.options import Options
from lightning_gendim.tracing.naming import select
from tests.helpers import analyzed, assert_same_numbers, blobs, loader, mlp, validated

CLOUDS = {
    "gaussian": lambda n: torch.randn(n, 16),
    "line": lambda n: torch.randn(n, 1),
    "grid": lambda n: torch.randint(6, (n, 4)).float(),
    "repeats": lambda n: torch.randn(30, 8)[torch.randint(30, (n,))],
    "tight": lambda n: 10 * torch.randn(10, 16)[torch.randint(10, (n,))] + torch.randn(n, 16) / 1e5,
    "heavy tail": lambda n: torch.randn(n, 8) * torch.randn(n, 1).mul(2).exp(),
    "collapsed": lambda n: torch.ones(n, 3),
    "huge": lambda n: 1e60 * torch.randn(n, 4).double(),
    "tiny": lambda n: 1e-60 * torch.randn(n, 4).double(),
}


def spy(monkeypatch, module, name):
    monkeypatch.setattr(module, name, watched := Mock(wraps=getattr(module, name)))
    return watched


@pytest.mark.parametrize("kind", CLOUDS)
@pytest.mark.parametrize(("n", "count"), [(1024, 20), (1000, 20), (1021, 20), (384, 1), (640, 25)])
def test_neighbours_are_those_of_a_full_sort(kind, n, count, monkeypatch):
    grouped = spy(monkeypatch, neighbors, "_nearest_by_groups")
    points = CLOUDS[kind](n)
    distances = self_distances(points)
    before = distances.clone()
    radii, indices = neighbors.nearest(distances, count)
    assert torch.equal(distances, before)
    assert grouped.called == (n != 1021)
    truth = cdist(points.double(), points.double()) + np.diag(np.full(n, np.inf))
    expected = np.sort(truth)[:, :count]
    np.testing.assert_allclose(radii, expected, rtol=1e-6)
    np.testing.assert_allclose(np.take_along_axis(truth, indices.numpy(), 1), expected, rtol=1e-6)
    assert (indices.sort().values.diff() > 0).all()


def test_neighbours_within_a_corner_of_a_larger_matrix():
    points = torch.randn(1280, 5).double()
    radii, _ = neighbors.nearest(self_distances(points)[256:, 256:], 20)
    np.testing.assert_allclose(radii, np.sort(cdist(points[256:], points[256:]))[:, 1:21])


@pytest.mark.parametrize("kind", CLOUDS)
def test_the_warm_start_leaves_the_optimum(kind, monkeypatch):
    warm_start = spy(monkeypatch, exact_solver, "column_prices")
    x, y = CLOUDS[kind](1200).double().chunk(2)
    cost = cdist(x, y)
    unit = cost.max() or 1
    exact = ot.emd2([], [], cost / unit, numItermax=10**8) * unit
    assert wasserstein(x, y, "exact").value == pytest.approx(exact, rel=1e-9, abs=0)
    assert warm_start.called


@pytest.mark.parametrize("kind", ["gaussian", "repeats", "tight"])
def test_the_warm_start_closes_most_of_the_duality_gap(kind, monkeypatch):
    dense_stages = spy(monkeypatch, prices, "_dense_potentials")
    cost = cdist(*CLOUDS[kind](2048).chunk(2))
    exact = ot.emd2([], [], cost, numItermax=10**8)

    def gap(duals):
        return exact - duals.mean() - (cost - duals).min(axis=1).mean()

    assert 0 <= gap(prices.column_prices(cost)) < 0.2 * gap(np.zeros(len(cost)))
    assert dense_stages.call_count == (1 if kind == "gaussian" else 2)


@pytest.mark.parametrize(("inputs", "outputs"), [(130, 130), (129, 160), (256, 128)])
@pytest.mark.parametrize("rank_one", [False, True])
def test_wide_convolutions_get_the_largest_singular_value_of_their_symbol(
    inputs, outputs, rank_one
):
    layer = nn.Conv2d(inputs, outputs, 3, padding=1)
    if rank_one:  # nearly all of the norm is off the diagonal, and at the last frequency tried
        layer.weight.data += torch.tensor([1.0, -1.0, 1.0]).outer(torch.tensor([1.0, -1.0, 1.0]))
    symbols = np.fft.fft2(layer.weight.detach().double().permute(2, 3, 0, 1), (6, 6), axes=(0, 1))
    expected = np.linalg.svd(symbols, compute_uv=False).max()
    net = nn.Sequential(nn.Identity(), layer)
    found = suffix_lipschitz(net, torch.randn(1, inputs, 5, 5), ["0"])["0"]
    assert expected <= found <= 1.001 * expected


def test_a_row_of_many_megabytes_is_kept_whole():
    net, (x, y) = mlp(8, 4096, 3), blobs(300)
    with torch.device("meta"):
        report = analyzed(net, [(x[:100], y[:100]), (x[100:], y[100:])], max_samples=300)
    with torch.no_grad():
        assert report["1"].diameter == pytest.approx(pdist(net[:2](x).double()).max(), rel=1e-6)
    assert_same_numbers(validated(net, loader(x, y), max_samples=300), report)


@torch.no_grad()
def test_a_large_row_has_its_own_pages_and_is_written_during_the_step():
    net, options, (x, y) = mlp(8, 4096, 3), Options(max_samples=300), blobs(20)
    collector = Collector(select(net, options), options, None)
    with collector.capturing((x[:10], y[:10])):
        net(x[:10])
    column = collector.reservoir.columns["1"]
    assert not column.untyped_storage().resizable()
    with collector.capturing((x[10:], y[10:])):
        net(x[10:])
        torch.testing.assert_close(column[:20], net[1].forward(net[0].forward(x)))


TRANSFORMS = {
    "vjp": lambda net, x: torch.func.vjp(net, x)[0],
    "jvp": lambda net, x: torch.func.jvp(net, (x,), (x,))[0],
    "functionalize": lambda net, x: torch.func.functionalize(net)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("width", [16, 4096])
def test_a_model_that_runs_inside_a_function_transform(transform, width):
    net, options = mlp(8, width, 3), {"max_samples": 300, "lipschitz": "empirical"}
    report = analyzed(
        net, forward_fn=lambda m, batch: TRANSFORMS[transform](m, batch[0]), **options
    )
    assert_same_numbers(report, analyzed(net, **options))


def test_a_step_that_leaves_inference_mode():
    def step(module, batch):
        with torch.inference_mode(False):
            return F.cross_entropy(module.net(batch[0].clone()), batch[1].clone())

    net = mlp(8, 4096, 3)
    assert_same_numbers(validated(net, step=step), validated(net))
