import pytest
import torch

from lightning_gendim.lipschitz import norms
from tests.lipschitz.oracles import top


def test_a_huge_matrix_gets_an_upper_bound(monkeypatch):
    monkeypatch.setattr(norms, "_LARGEST_EXACT_SIDE", 8)
    weight = torch.randn(20, 30)
    assert top(weight) <= norms.matrix_norm(weight) <= 2 * top(weight)
    assert norms.matrix_norm(weight[:8]) == pytest.approx(top(weight[:8]))


def test_frozen_weights_are_measured_once_and_any_change_is_seen():
    cache, weight, calls = norms.NormCache(), torch.randn(4, 4), []
    for change in (None, None, lambda w: w.data[0, 0].add_(1e-6), lambda w: w.data.neg_()):
        if change:
            change(weight)
        cache.get(weight, "matrix", lambda: calls.append(1) or 1.0)
        cache.forget_unused()
    assert len(calls) == 3
