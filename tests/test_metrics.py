import pytest
import torch
from torchmetrics import MetricCollection

from lightning_gendim.functional import intrinsic_dimension, wasserstein
from lightning_gendim.metrics import IntrinsicDimension, WassersteinDistance


def test_batches_give_the_functions_values():
    x, y = torch.randn(300, 2, 3), torch.randn(150, 2, 3)
    dimension, distance = IntrinsicDimension("tle"), WassersteinDistance()
    for a, b in zip(x.split(30), y.split(15), strict=True):
        dimension.update(a)
        distance.update(a, b)
    assert dimension.compute().shape == distance.compute().shape == ()
    assert dimension.compute() == pytest.approx(intrinsic_dimension(x, "tle"))
    assert distance.compute() == pytest.approx(wasserstein(x, y).value)


def test_memory_is_bounded_and_batching_does_not_matter():
    x, values = torch.randn(3000, 4), []
    for size in (17, 3000):
        metric = IntrinsicDimension(max_samples=100, seed=2)
        for batch in x.split(size):
            metric.update(batch)
            assert sum(map(len, metric.x_rows)) <= 200
        values.append(metric.compute())
    assert values[0] == values[1]


def test_forward_reset_and_collections():
    x = torch.randn(200, 4)
    metrics = MetricCollection({"mle": IntrinsicDimension(), "mom": IntrinsicDimension("mom")})
    assert metrics(x[:100])["mle"] == pytest.approx(intrinsic_dimension(x[:100]))
    metrics(x[100:])
    assert metrics.compute()["mom"] == pytest.approx(intrinsic_dimension(x, "mom"))
    metrics.reset()
    with pytest.raises(ValueError, match="call `update`"), pytest.warns(UserWarning):
        metrics.compute()


@pytest.mark.parametrize("other", [{"max_samples": 200}, {"seed": 1}, {"method": "twonn"}])
def test_a_collection_gives_each_metric_the_value_that_it_has_alone(other):
    settings = {"a": {"max_samples": 40}, "b": {"max_samples": 40, **other}}
    together = MetricCollection({name: IntrinsicDimension(**s) for name, s in settings.items()})
    x = torch.randn(400, 6)
    for batch in x.split(20):
        together.update(batch)
    for name, value in together.compute().items():
        assert value == IntrinsicDimension(**settings[name])(x)
