import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from lightning_gendim import GeneralizationMonitor
from tests.helpers import Wrapped, analyzed, assert_same_numbers, loader, mlp, one_warning, trainer
from tests.lipschitz.oracles import constant, jacobian_norm


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
    ],
)
def test_the_weights_that_really_ran_count(wrap):
    layer, x = wrap(nn.Linear(6, 4)).eval(), torch.randn(1, 6)
    for parameter in layer.parameters():
        parameter.data.mul_(3)
    assert constant(layer, x) == pytest.approx(jacobian_norm(layer, x), rel=1e-5)


@pytest.mark.parametrize("assign", [torch.Tensor.copy_, lambda p, value: setattr(p, "data", value)])
def test_weights_swapped_within_the_step(assign):
    averaged = mlp(seed=1)

    def load(module, values):
        for parameter, value in zip(module.parameters(), values, strict=True):
            assign(parameter, value.detach())

    def step(module, batch):
        raw = [parameter.clone() for parameter in module.parameters()]
        load(module, averaged.parameters())
        loss = F.cross_entropy(module(batch[0]), batch[1])
        load(module, raw)
        return loss

    module, monitor = Wrapped(step=step), GeneralizationMonitor(train_data=loader())
    with one_warning("another output"):
        trainer(monitor, inference_mode=False).validate(module, loader(), verbose=False)
    assert_same_numbers(monitor.report, analyzed(averaged))
