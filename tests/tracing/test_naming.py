from collections import OrderedDict

from torch import nn

from tests.helpers import analyzed, blobs, diameter, names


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
