from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

from lightning_gendim.capture.sampling import Reservoir, position_keys
from lightning_gendim.capture.sketch import Sketcher
from lightning_gendim.functional import intrinsic_dimension
from tests.helpers import (
    all_notes,
    analyzed,
    assert_same_numbers,
    blobs,
    loader,
    mlp,
    names,
    one_warning,
    validated,
)
from tests.networks import Apply


def diameter(x):
    return pytest.approx(float(torch.pdist(x.detach().flatten(1).double()).max()), rel=1e-5)


@pytest.mark.parametrize("batch_size", [1, 7, 199, 500])
def test_the_sample_is_the_same_at_any_batch_size(batch_size):
    report = analyzed(data=loader(batch_size=batch_size), max_samples=60)
    assert_same_numbers(report, analyzed(max_samples=60))


def test_the_reservoir_is_bounded_and_uniform():
    reservoir = Reservoir(500, seed=3)
    for positions in np.array_split(np.arange(20_000), 61):
        admission = reservoir.admit(positions, len(positions))
        reservoir.write("position", admission, admission.pick(torch.from_numpy(positions)))
    kept = reservoir.columns["position"].numpy()
    assert set(kept) == set(np.argsort(position_keys(np.arange(20_000), 3))[:500])
    assert stats.kstest(kept / 20_000, "uniform").pvalue > 0.01
    assert analyzed(max_samples=60, seed=1)["1"].diameter != analyzed(max_samples=60)["1"].diameter


def test_a_set_sorted_by_class_is_like_a_shuffled_one():
    x, y = blobs(3000)
    order = y.argsort()
    shuffled, by_class = (
        analyzed(data=loader(*d), max_samples=800, splits=8) for d in ((x, y), (x[order], y[order]))
    )
    assert_same_numbers(shuffled, by_class, 0.1, ["dimension", "wasserstein"])


def test_wide_activations_are_sketched_and_keep_their_geometry():
    net = nn.Sequential(
        nn.Conv2d(3, 12, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(12 * 1024, 3)
    )
    x = F.interpolate(torch.randn(150, 3, 2, 2), 32, mode="bilinear")
    row = analyzed(net, loader(x))["1"]
    full = net[:3](x).detach()
    assert row.width == 12 * 1024
    assert "sketched" in row.notes[0]
    assert row.dimension == pytest.approx(intrinsic_dimension(full), rel=0.03)
    assert row.diameter == pytest.approx(float(torch.pdist(full).max()), rel=0.03)


@pytest.mark.parametrize("pattern", ["constant", "one pixel of every channel"])
def test_the_sketch_is_not_fooled_by_structure(pattern):
    x = torch.ones(1, 64 * 4096)
    if pattern != "constant":
        x = x * (torch.arange(64 * 4096) % 4096 == 5)
    ratios = [float(Sketcher(seed)(x).norm() / x.norm()) for seed in range(10)]
    assert ratios == pytest.approx([1] * 10, abs=0.06)


def test_an_in_place_relu_does_not_reach_the_row_before_it():
    net = mlp()
    net[1].inplace = True
    assert analyzed(net, layers=["0"])["0"].diameter == diameter(net[0](blobs()[0]))


def test_each_call_of_a_module_has_its_own_row():
    shared, x = nn.Linear(8, 8), blobs()[0]
    net = nn.Sequential(shared, nn.Tanh(), shared, nn.Linear(8, 3))
    report = analyzed(net, layers=["0"])
    assert names(report) == ["0#0", "0#1", "output"]
    assert report["0#0"].diameter == diameter(shared(x))
    assert report["0#1"].diameter == diameter(net[:3](x))
    assert names(analyzed(net, layers=["0#1"])) == ["0#1", "output"]


def test_a_hidden_module_named_output():
    net = nn.Sequential(OrderedDict(output=nn.Linear(8, 8), head=nn.Linear(8, 3)))
    assert names(analyzed(net)) == names(analyzed(net, layers=["output"])) == ["output#0", "output"]


def test_a_module_that_never_runs_is_named():
    net = Apply(lambda x, used, unused: used(x), mlp(), nn.Linear(1, 1))
    with one_warning(r"'parts\.1' did not run"):
        assert names(analyzed(net, layers=["parts.*"])) == ["parts.0", "output"]


def test_a_module_that_skips_a_batch_has_no_numbers():
    net = Apply(lambda x, f, g: g(f(x) if len(x) == 32 else x), nn.Tanh(), mlp())
    with one_warning("did not run in every batch"):
        report = analyzed(net, layers=["parts.0", "parts.1.1"])
    assert report["parts.0"].dimension is None
    assert report["parts.1.1"].bound > 0


def test_a_dead_layer_is_collapsed_and_never_best():
    net = mlp()
    net[2].bias.data.fill_(-100)
    report = analyzed(net)
    assert (report["3"].dimension, report["3"].wasserstein, report["3"].collapsed) == (0, 0, True)
    assert report["3"].label_noise == pytest.approx(2 * 2 / 3, abs=0.2)
    assert "collapsed" in all_notes(report)
    assert report.best_layer == report.best_probe_layer == "1"


def test_repeats_and_few_samples_are_noted():
    x, y = blobs(15)
    report = analyzed(data=loader(torch.cat([x, x[:2]]), torch.cat([y, y[:2]])))
    assert "duplicates left out of the dimension: 2" in report["1"].notes
    assert "only 14 neighbours" in all_notes(report)
    with one_warning("7 samples are too few; at least 8"):
        assert validated(data=loader(*blobs(7))) is None


@dataclass
class Boxed:
    count: int
    features: torch.Tensor


@pytest.mark.parametrize(
    ("box", "unbox"),
    [
        (lambda z: (z, z.sum()), lambda b: b[0]),
        (lambda z: (z.argmax(1), z), lambda b: b[1]),
        (lambda z: {"extra": 2 * z, "logits": z}, lambda b: b["logits"]),
        (lambda z: Boxed(1, z), lambda b: b.features),
    ],
)
def test_structured_outputs(box, unbox):
    net = mlp()
    boxed = nn.Sequential(
        Apply(lambda x, f: box(f(x)), net[:2]), Apply(lambda b, f: box(f(unbox(b))), net[2:])
    )
    assert_same_numbers(analyzed(boxed, layers=["0"]), analyzed(layers=["1"]))


def test_an_output_without_a_batch_axis_asks_for_reduce():
    net = nn.Sequential(Apply(torch.flatten), Apply(lambda x: x.view(-1, 8)), mlp())
    with one_warning("'0'.*pass a `reduce` function"):
        assert analyzed(net, layers=["0"]).min_bound > 0
    report = analyzed(net, layers=["0"], reduce={"0": lambda flat: flat.view(-1, 8)})
    assert report["0"].diameter == diameter(blobs()[0])


@pytest.mark.parametrize("reduce", ["mean", "first", "last", "flatten"])
def test_reductions(reduce):
    net, x = nn.Sequential(nn.Linear(4, 6), nn.Flatten(), nn.Linear(30, 3)), torch.randn(60, 5, 4)
    z = net[0](x)
    expected = {"mean": z.mean(1), "first": z[:, 0], "last": z[:, -1], "flatten": z}[reduce]
    row = analyzed(net, loader(x), layers=["0"], reduce=reduce)["0"]
    assert row.diameter == diameter(expected)
    assert (row.lipschitz_spectral is None) == (reduce != "flatten")


def test_images_of_several_sizes_need_pooling():
    net = nn.Sequential(nn.Conv2d(3, 6, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3))
    batches = [torch.randn(20, 3, side, side) for side in (60, 70)]
    with one_warning("size differs between batches.*reduce='mean'"):
        analyzed(net, batches, layers=["0"])
    report = analyzed(net, batches, layers=["0", "1"], reduce="mean")
    assert report["0"].wasserstein == pytest.approx(report["1"].wasserstein, rel=1e-4)


def test_an_explicit_output():
    net = Apply(lambda x, main, side: (main(x), side(x))[1], mlp(), nn.Linear(8, 5))
    assert_same_numbers(analyzed(net, output="parts.0"), analyzed())


def test_a_model_that_reads_raw_text():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, texts):
            return self.net(torch.tensor([[float(word) for word in t.split()] for t in texts]))

    x, y = blobs()
    batches = [
        ([" ".join(map(str, row)) for row in part.tolist()], labels)
        for part, labels in loader(x, y)
    ]
    assert_same_numbers(analyzed(Reader(), batches), analyzed())
