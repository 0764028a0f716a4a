import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import RidgeCV

from lightning_gendim.geometry.dimension import effective_rank
from lightning_gendim.geometry.heads import PENALTIES, fit_head
from tests.helpers import blobs


@pytest.mark.parametrize("width", [5, 60, 400])
@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e4])
def test_the_head_is_scikit_learns_ridge(width, scale):
    x, y = blobs(300, width, classes=4)
    x = scale * (x + 3 * torch.randn_like(x) + 10)
    variance = float(x[:150].double().var(dim=0, correction=0).sum())
    ridge = RidgeCV([variance * penalty for penalty in PENALTIES])
    ridge.fit(x[:150].double().numpy(), F.one_hot(y[:150]).double().numpy())
    scores = fit_head(x[:150], y[:150]).scores(x[150:])
    assert scores.numpy() == pytest.approx(ridge.predict(x[150:].double().numpy()), abs=1e-3)


def test_a_head_names_the_classes_that_it_saw():
    x, y = blobs()
    head = fit_head(x, 10 * y + 5)
    assert (head.predict(x) == 10 * y + 5).float().mean() > 0.9


@pytest.mark.parametrize(("rows", "width", "rank"), [(600, 40, 40), (600, 40, 3), (900, 700, 90)])
def test_effective_rank_is_that_of_a_dense_svd(rows, width, rank):
    x = (torch.randn(rows, rank) @ torch.randn(rank, width)).relu()
    used = x[:512] if width > 512 else x
    singular = np.linalg.svd(used.double().numpy(), compute_uv=False)
    shares = singular / singular.sum()
    assert effective_rank(x) == pytest.approx(np.exp(-(shares * np.log(shares)).sum()), rel=1e-4)
