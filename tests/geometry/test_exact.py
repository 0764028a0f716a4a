from unittest.mock import Mock

import numpy as np
import ot
import pytest
from scipy.spatial.distance import cdist

from lightning_gendim.functional import wasserstein
from lightning_gendim.geometry import exact as exact_solver
from lightning_gendim.geometry import prices
from tests.geometry.clouds import CLOUDS


def spy(monkeypatch, module, name):
    monkeypatch.setattr(module, name, watched := Mock(wraps=getattr(module, name)))
    return watched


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
