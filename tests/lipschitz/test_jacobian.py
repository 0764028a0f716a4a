import pytest
import torch
from torch import nn

from lightning_gendim.functional import suffix_lipschitz
from tests.helpers import blobs, loader, mlp, validated
from tests.networks import Encoder, Recurrent, sentences


@pytest.mark.parametrize(("classes", "tolerance"), [(3, 1e-5), (200, 0.02)])
def test_jacobians_under_inference_mode_match_autograd(classes, tolerance):
    net, (x, _) = mlp(8, 16, 12, classes), blobs()
    jacobians = torch.func.vmap(torch.func.jacrev(net[2:]))(net[:2](x[:16]))
    expected = torch.linalg.matrix_norm(jacobians, 2).max().item()
    row = validated(net, lipschitz="jacobian")["net.1"]
    assert row.lipschitz_method == "jacobian"
    assert row.lipschitz == pytest.approx(expected, rel=tolerance)
    assert row.lipschitz <= suffix_lipschitz(net, x, ["1"])["1"]
    assert all(parameter.grad is None for parameter in net.parameters())


@pytest.mark.parametrize(
    "make", [Encoder, lambda: Encoder(False), lambda: Recurrent(nn.LSTM, True, False)]
)
def test_jacobians_through_attention_and_recurrence(make):
    net = make()
    net.head = nn.Linear(net.head.in_features, 40)
    report = validated(net, loader(*sentences()), lipschitz="jacobian")
    assert {row.lipschitz_method for row in report.layers} == {"jacobian"}
    head = torch.linalg.matrix_norm(net.head.weight, 2).item()
    assert report.layers[-2].lipschitz == pytest.approx(head, rel=0.02)
    assert torch.backends.mha.get_fastpath_enabled() and torch.backends.mkldnn.enabled
