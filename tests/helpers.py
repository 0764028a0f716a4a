import functools
import inspect
import sys
import warnings
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gendim import GeneralizationMonitor, GeneralizationWarning, analyze

ROOT = Path(__file__).parents[1]
FIELDS = ("dimension", "wasserstein", "diameter", "lipschitz", "label_noise", "geometry", "bound")
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "max_epochs": 1,
}


def mlp(*widths, seed=0):
    torch.manual_seed(seed)
    widths = widths or (8, 16, 12, 3)
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def blobs(n=200, width=8, classes=3, seed=0):
    centres = 1.5 * torch.randn(classes, width, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(classes, (n,), generator=generator)
    return centres[y] + torch.randn(n, width, generator=generator), y


def loader(*tensors, batch_size=32, **kwargs):
    return DataLoader(TensorDataset(*(tensors or blobs())), batch_size, **kwargs)


def classification_step(module, batch):
    return F.cross_entropy(module.net(batch[0]), batch[1])


class Wrapped(L.LightningModule):
    """Any network as a LightningModule; `step(module, batch)` gives the loss."""

    def __init__(self, net=None, step=classification_step):
        super().__init__()
        self.net, self.step = mlp() if net is None else net, step

    def forward(self, *args, **kwargs):
        return self.net(*args, **kwargs)

    def training_step(self, batch):
        return self.step(self, batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.step(self, batch), batch_size=1)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.step(self, batch)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=1e-2)


def trainer(*callbacks, **kwargs):
    return L.Trainer(callbacks=list(callbacks), **{**QUIET, **kwargs})


def fit(*callbacks, module=None, train=None, val=None, ckpt_path=None, **kwargs):
    runner = trainer(*callbacks, **kwargs)
    train = loader(*blobs(seed=1), shuffle=True) if train is None else train
    runner.fit(
        Wrapped() if module is None else module,
        train,
        loader() if val is None else val,
        ckpt_path=ckpt_path,
    )
    return runner


def validated(net=None, data=None, step=classification_step, **options):
    """The report of one `Trainer.validate`, which runs in inference mode."""
    monitor = GeneralizationMonitor(**options)
    module = net if isinstance(net, L.LightningModule) else Wrapped(net, step)
    if isinstance(data, list):  # Lightning would take it for a list of loaders
        data = DataLoader(data, batch_size=None)
    with warnings.catch_warnings():
        if "train_data" in options:  # many tests pass the held-out loader, to expect no gap
            warnings.filterwarnings("ignore", "lightning_gendim: leak")
        trainer(monitor).validate(module, loader() if data is None else data, verbose=False)
    return monitor.report


def analyzed(net=None, data=None, **options):
    net, data = mlp() if net is None else net, loader() if data is None else data
    return analyze(net, data, progress=False, **options)


def names(report):
    return [row.name for row in report.layers]


def all_notes(report):
    return " | ".join([*report.notes, *(note for row in report.layers for note in row.notes)])


def assert_same_numbers(first, second, rel=1e-4, fields=FIELDS):
    """Each of `fields` must have been measured, except `label_noise` where there are no labels."""
    assert (first.n, first.n_kept, len(first.layers)) == (
        second.n,
        second.n_kept,
        len(second.layers),
    )
    is_label_free = first.loss == second.loss == "none"
    assert first.error == pytest.approx(second.error, abs=rel)
    if first.error is None and not is_label_free:  # a regression has only its loss
        assert first.loss == second.loss == "mse", "neither report has an error"
        assert first.held_out_loss is not None
        assert first.held_out_loss == pytest.approx(second.held_out_loss, rel)
    for a, b in zip(first.layers, second.layers, strict=True):
        assert a.bound is not None
        for field in fields:
            expected = getattr(b, field)
            if not (field == "label_noise" and is_label_free):
                assert expected is not None, f"{b.name} has no {field} to compare with"
            assert getattr(a, field) == (expected and pytest.approx(expected, rel)), (a.name, field)


def _is_the_packages(value):
    """`type`, since a stand-in gives the `__class__` and the attributes of what it wraps."""
    if issubclass(type(value), nn.Module):  # one of its metrics or probes, which the user put there
        return False
    if isinstance(value, functools.partial):
        value = value.func
    owner = value if inspect.isroutine(value) else type(value)
    return (getattr(owner, "__module__", None) or "").partition(".")[0] == "lightning_gendim"


def assert_no_hooks(module):
    """Nothing that watches a batch is left: no stand-in, no function mode, no eager stance."""
    for name, part in module.named_modules():
        assert not vars(part).keys() & {"forward", "__getstate__", "_compiled_call_impl"}, name
        for attribute, value in vars(part).items():
            # Torch keeps every kind of registered hook in a dict.
            held = value.values() if isinstance(value, dict) else [value]
            assert not any(map(_is_the_packages, held)), (name, attribute)
    assert torch._C._len_torch_function_stack() == 0
    if "torch._dynamo" in sys.modules:
        assert torch._dynamo.eval_frame._stance.stance == "default"


@contextmanager
def one_warning(match):
    with pytest.warns(GeneralizationWarning, match=match) as caught:
        yield
    assert len([w for w in caught if w.category is GeneralizationWarning]) == 1


def events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    sizes = dict.fromkeys(("scalars", "images", "histograms", "tensors"), 0)
    return EventAccumulator(str(folder), sizes).Reload()


@functools.cache
def digits():
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return torch.tensor(x / 16).float()[order], torch.tensor(y)[order]


def train_on(net, x, y, steps=300):
    optimizer = torch.optim.Adam(net.parameters(), 5e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
    return net.eval()


@functools.cache
def digit_classifier():
    """Trained on the first 600 digits."""
    x, y = digits()
    with torch.random.fork_rng(devices=[]), torch.enable_grad():  # whichever test asks first
        return train_on(mlp(64, 48, 32, 10), x[:600], y[:600])


def diameter(x):
    return pytest.approx(float(torch.pdist(x.detach().flatten(1).double()).max()), rel=1e-5)
