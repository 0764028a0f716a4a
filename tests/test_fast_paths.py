"""The code that only large inputs reach, against independent answers. Nothing is timed."""

import numpy as np
import ot
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import cdist, pdist
from torch import nn

from lightning_gendim.functional import suffix_lipschitz, wasserstein
from lightning_gendim.geometry import neighbors
from lightning_gendim.geometry.distances import self_distances
from lightning_gendim.geometry.prices import column_prices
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


@pytest.mark.parametrize("kind", CLOUDS)
@pytest.mark.parametrize(("n", "count"), [(1024, 20), (1000, 20), (1021, 20), (384, 1), (640, 25)])
def test_neighbours_are_those_of_a_full_sort(kind, n, count):
    points = CLOUDS[kind](n)
    distances = self_distances(points)
    assert (neighbors._group_size(distances, count) is None) == (n == 1021)
    before = distances.clone()
    radii, indices = neighbors.nearest(distances, count)
    assert torch.equal(distances, before)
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
def test_the_warm_start_leaves_the_optimum(kind):
    x, y = CLOUDS[kind](1200).double().chunk(2)
    cost = cdist(x, y)
    unit = cost.max() or 1
    exact = ot.emd2([], [], cost / unit, numItermax=10**8) * unit
    assert wasserstein(x, y, "exact").value == pytest.approx(exact, rel=1e-9, abs=0)


@pytest.mark.parametrize("kind", ["gaussian", "repeats", "tight"])
def test_the_warm_start_closes_most_of_the_duality_gap(kind):
    cost = cdist(*CLOUDS[kind](2048).chunk(2))
    exact = ot.emd2([], [], cost, numItermax=10**8)

    def gap(prices):
        return exact - prices.mean() - (cost - prices).min(axis=1).mean()

    assert 0 <= gap(column_prices(cost)) < 0.2 * gap(np.zeros(len(cost)))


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


def test_a_step_that_leaves_inference_mode():
    def step(module, batch):
        with torch.inference_mode(False):
            return F.cross_entropy(module.net(batch[0].clone()), batch[1].clone())

    assert_same_numbers(validated(step=step), validated())
