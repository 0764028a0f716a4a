"""Steps and data sets that do more than call the model: the numbers are right, or withheld."""

import ctypes
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

from lightning_gendim import GeneralizationMonitor
from lightning_gendim.functional import suffix_lipschitz
from tests.helpers import (
    Wrapped,
    all_notes,
    analyzed,
    assert_same_numbers,
    blobs,
    fit,
    loader,
    mlp,
    names,
    one_warning,
    trainer,
    validated,
)
from tests.networks import Apply

X, Y = blobs()


@pytest.mark.parametrize(
    "loss",
    [
        lambda u, y: F.cross_entropy(-u, y),
        lambda u, y: F.cross_entropy(F.normalize(u) @ torch.ones(3, 3).triu(), y),
        lambda u, y: F.mse_loss(u.sigmoid().sum(1), y.float()),
        lambda u, y: (torch.cdist(u, u) * (y[:, None] == y)).mean(),
        lambda u, y: F.gaussian_nll_loss(u[:, 0], y.float(), u[:, 1].exp()),
    ],
)
def test_an_output_that_is_not_the_prediction_gets_no_error(loss):
    with one_warning("label-free.*pass `loss`"):
        report = validated(step=lambda m, b: loss(m(b[0]), b[1]))
    assert (report.error, report.certified_error, report.held_out_loss) == (None, None, None)
    assert report.min_bound > 0


def test_a_loss_written_by_hand_finds_its_own_labels():
    def step(module, batch):
        return -module(batch[0]).log_softmax(1).gather(1, batch[2][:, None]).mean()

    assert_same_numbers(validated(data=loader(X, Y.flip(0), Y), step=step), analyzed())


def test_squared_error_in_reverse_or_by_hand():
    data = loader(X, torch.randn(200, 3))
    for loss in (lambda u, y: F.mse_loss(y, u), lambda u, y: (y - u).square().mean()):
        report = validated(data=data, step=lambda m, b, loss=loss: loss(m(b[0]), b[1]))
        assert_same_numbers(report, analyzed(data=data))
    with one_warning("does not look like mse"):
        validated(data=data, step=lambda m, b: (m(b[0]) - b[1] / 9).square().mean())


@pytest.mark.parametrize("clamp", [lambda p: p.clamp(1e-6, 1 - 1e-6), lambda p: p.clamp_min(1e-6)])
def test_a_clamped_sigmoid_is_undone(clamp):
    net, (x, y) = mlp(8, 16, 1), blobs(classes=2)
    clamped = nn.Sequential(*net, Apply(lambda u: clamp(u.sigmoid())))
    report = validated(
        clamped, loader(x, y), lambda m, b: F.binary_cross_entropy(m(b[0])[:, 0], b[1].float())
    )
    assert_same_numbers(report, analyzed(net, loader(x, y)), 1e-3)


def test_an_auxiliary_head_is_not_the_output():
    def step(module, batch):
        hidden = module.net[:4](batch[0])
        side = 0.3 * F.cross_entropy(module.side(hidden), batch[1])
        return side + F.cross_entropy(module.net[4](hidden), batch[1])

    module = Wrapped(step=step)
    module.side = nn.Linear(12, 3)
    report = validated(module)
    assert report.output_module == "net.4"
    assert "several losses" in all_notes(report)


def test_layers_inside_a_sorted_batch_are_left_out():
    def forward(x, before, inside, after):
        hidden = before(x)
        order = x[:, 0].argsort()
        return after(inside(hidden[order])[order.argsort()])

    net = mlp()
    with one_warning("reorders the batch"):
        report = analyzed(Apply(forward, net[:2], net[2:4], net[4]))
    assert names(report) == ["parts.0.1", "output"]
    assert report.layers[0].label_noise == analyzed()["1"].label_noise


def test_having_no_hidden_row_is_explained():
    video = Apply(lambda x, net: net(x.flatten(0, 1)).view(len(x), 4, 3).mean(1), mlp())
    with one_warning("no hidden layer.*`reduce`"):
        analyzed(video, loader(torch.randn(50, 4, 8)))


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


def test_an_input_prepared_in_place_needs_forward_fn():
    with one_warning("forward_fn"):
        report = validated(
            step=lambda m, b: F.cross_entropy(m(b[0].div_(9)), b[1]), train_data=loader()
        )
    assert report.gap is None


def custom_kernel(x):
    result = torch.empty_like(x)
    ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
    return x + 100 * result


def set_data(x):
    x.data = 5 * x.data
    return x


@pytest.mark.parametrize("function", [custom_kernel, set_data])
def test_unseen_writes_have_no_constant(function):
    net = nn.Sequential(nn.Linear(2, 2), Apply(function))
    assert suffix_lipschitz(net, torch.randn(3, 2), ["0"]) == {"0": math.inf}


def test_an_input_is_no_mask_for_having_the_word_in_its_name():
    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(2, 2)

        def forward(self, masked_x):
            return self.inner(masked_x) + masked_x

    assert suffix_lipschitz(Skip(), {"masked_x": torch.randn(3, 2)}, ["inner"]) == {
        "inner": math.inf
    }


@pytest.mark.parametrize("hook", ["on_validation_batch_start", "on_validation_batch_end"])
@pytest.mark.parametrize("order", [1, -1])
def test_another_callbacks_forward_pass_is_not_a_call_of_the_step(hook, order):
    other, monitor = LambdaCallback(**{hook: lambda _, m, *a: m(X[:32])}), GeneralizationMonitor()
    trainer(*[other, monitor][::order]).validate(Wrapped(), loader(), verbose=False)
    assert names(monitor.report) == ["net.1", "net.3", "output"]
    assert_same_numbers(monitor.report, analyzed())


def test_extra_passes_leave_logs_metrics_and_lists_alone():
    class Talkative(Wrapped):
        def forward(self, x):
            logits = self.net(x)
            self.log("size", x.norm(), batch_size=1)
            self.total.update(x.norm())
            self.seen.append(len(x))
            return logits

    def run(**options):
        module = Talkative(step=lambda m, b: F.cross_entropy(m(b[0]), b[1]))
        module.total, module.seen = torchmetrics.SumMetric(), []
        (logged,) = trainer(GeneralizationMonitor(**options)).validate(
            module, loader(), verbose=False
        )
        return logged["size"], float(module.total.compute()), module.seen

    assert run(train_data=loader(9 * X, Y)) == run()


GLOBAL_GENERATOR = np.random.default_rng()


class Transformed(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + self.transform(index), Y[index]


class LazyFile:
    file = None

    def __call__(self, index):
        self.file = self.file or open(__file__, "rb", buffering=0)  # noqa: SIM115
        return self.file.read(1)[0] / 100


def with_a_global():
    GLOBAL_GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state
    return DataLoader(Transformed(lambda _: GLOBAL_GENERATOR.random()), 32)


def with_a_deep_closure():
    generator = np.random.default_rng(0)
    dataset = Transformed(lambda _: generator.random())
    for _ in range(5):
        dataset = torch.utils.data.Subset(dataset, range(200))
    return DataLoader(dataset, 32)


@pytest.mark.parametrize(
    "make",
    [
        with_a_global,
        with_a_deep_closure,
        lambda: DataLoader(Transformed(LazyFile()), 32, num_workers=1),
    ],
)
def test_data_sets_with_state_of_their_own_train_the_same(make):
    def weights(*callbacks):
        return fit(*callbacks, train=make(), max_epochs=2).lightning_module.state_dict()

    torch.testing.assert_close(
        weights(GeneralizationMonitor(train_data="trainer")), weights(), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("sampler", "limit"), [(None, 2), (WeightedRandomSampler([1] * 64 + [0] * 136, 200), 1.0)]
)
def test_the_training_loss_is_over_samples_that_were_trained_on(sampler, limit):
    monitor = GeneralizationMonitor(train_data="trainer")
    net = fit(monitor, train=loader(sampler=sampler), limit_train_batches=limit).lightning_module
    assert monitor.report.train_loss == pytest.approx(F.cross_entropy(net(X[:64]), Y[:64]).item())


def test_a_training_stream_that_declines_its_length():
    class Unsized(IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

        def __len__(self):
            raise TypeError

    monitor = GeneralizationMonitor()
    fit(monitor, train=DataLoader(Unsized(), 32))
    assert monitor.report.min_bound > 0
    assert "training set's size is unknown" in all_notes(monitor.report)


def test_analyze_explains_what_it_cannot_call():
    with pytest.raises(TypeError, match="forward_fn"):
        analyzed(data=[{"input": X, "label": Y}])
    with pytest.raises(ValueError, match="received a Dataset"):
        analyzed(data=loader().dataset)
