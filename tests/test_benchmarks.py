import lightning as L
import pytest

from benchmarks import timing
from tests.helpers import loader, mlp


def test_each_rival_is_charged_for_its_own_validations_only(monkeypatch):
    now = [0.0]

    class Spending(L.Callback):
        def __init__(self, seconds):
            self.seconds = seconds

        def on_validation_epoch_end(self, trainer, module):
            now[0] += self.seconds

    monkeypatch.setattr(timing, "clock", lambda: now[0])
    monkeypatch.setattr(timing, "_REST", 0)
    plain, added = timing.added_seconds(mlp(), loader(), "cpu", 3, Spending(2), Spending(5))
    assert (plain, added) == (0, [[2] * 3, [5] * 3])
    assert timing.mean_and_error([1, 3]) == pytest.approx((2, 1))
