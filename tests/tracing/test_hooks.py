import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_gendim import GeneralizationMonitor
from tests.helpers import (
    Wrapped,
    analyzed,
    assert_no_hooks,
    assert_same_numbers,
    blobs,
    fit,
    loader,
    names,
    trainer,
    validated,
)

X, Y = blobs()


def test_hooks_exist_only_while_capturing():
    probe = LambdaCallback(on_train_batch_start=lambda _, module, *a: assert_no_hooks(module))
    module = fit(GeneralizationMonitor(), probe, max_epochs=2).lightning_module
    assert_no_hooks(module)
    torch.save(copy.deepcopy(module), io.BytesIO())


def failing_step(module, batch):
    module.net(batch[0])
    raise KeyError("the user's own bug")


def test_no_hook_outlives_an_exception():
    module, monitor = Wrapped(step=failing_step), GeneralizationMonitor()
    with pytest.raises(KeyError, match="own bug"):
        trainer(monitor).validate(module, loader())
    assert_no_hooks(module)
    assert pickle.loads(pickle.dumps(monitor)).report is None


def test_a_copy_made_inside_the_step_runs_its_own_weights():
    def step(module, batch):
        twin = copy.deepcopy(module.net)
        nn.init.zeros_(twin[4].weight)
        assert torch.equal(twin(batch[0])[0], twin[4].bias)
        return F.cross_entropy(module.net(batch[0]), batch[1])

    assert_same_numbers(validated(step=step), analyzed())


@pytest.mark.parametrize("hook", ["on_validation_batch_start", "on_validation_batch_end"])
@pytest.mark.parametrize("order", [1, -1])
def test_another_callbacks_forward_pass_is_not_a_call_of_the_step(hook, order):
    other, monitor = LambdaCallback(**{hook: lambda _, m, *a: m(X[:32])}), GeneralizationMonitor()
    trainer(*[other, monitor][::order]).validate(Wrapped(), loader(), verbose=False)
    assert names(monitor.report) == ["net.1", "net.3", "output"]
    assert_same_numbers(monitor.report, analyzed())
