import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler, default_collate

from lightning_gendim import GeneralizationMonitor, diagnose
from lightning_gendim.cli import main
from lightning_gendim.outcomes import training_inputs as searching
from lightning_gendim.outcomes.fingerprints import Fingerprinter
from tests.helpers import (
    Wrapped,
    analyzed,
    blobs,
    digit_classifier,
    digits,
    fit,
    loader,
    mlp,
    one_warning,
)
from tests.test_devices import Counted


def planted(count=30):
    (x, y), (train_x, train_y) = blobs(), blobs(seed=1)
    x[50 : 50 + count], y[50 : 50 + count] = train_x[:count], train_y[:count]
    return x, y


def leaks(report):
    return [suspect for suspect in report.suspects if suspect.kind == "leak"]


def test_a_leak_warns_once_and_is_named_beside_every_certificate(capsys):
    monitor, (_, y) = GeneralizationMonitor(max_samples=16), planted()
    with one_warning("30 of 200 held-out inputs are copies"):
        runner = fit(monitor, val=loader(*planted()), max_epochs=3)
    report = monitor.report
    assert report.leaked == 0.15 == pytest.approx(float(runner.callback_metrics["gendim/leaked"]))
    assert "gendim/certified_error" in runner.callback_metrics
    assert [(s.index, s.label) for s in leaks(report)] == [(i, y[i]) for i in range(50, 80)]
    assert [(finding.kind, finding.epoch) for finding in monitor.findings] == [("leak", 0)]
    report.save("report.json")
    printed = capsys.readouterr().out
    main(["show", "report.json"])
    for text in (printed, str(report), report._repr_html_(), capsys.readouterr().out):
        assert "NOT VALID: 15.0%" in text


def test_a_test_set_is_compared_with_the_fits_training_data():
    monitor = GeneralizationMonitor()
    runner = fit(monitor)
    assert monitor.report.leaked == 0
    runner.test(runner.lightning_module, loader(*planted()), verbose=False)
    assert [finding.message[:8] for finding in monitor.findings] == ["test: 30"]
    runner.test(Wrapped(), loader(*planted()), verbose=False)
    assert monitor.report.leaked is None


def test_one_stray_copy_is_listed_and_raises_no_alarm():
    monitor = GeneralizationMonitor()
    fit(monitor, val=loader(*planted(1)))
    assert (monitor.report.leaked, len(leaks(monitor.report))) == (0, 1)


@pytest.mark.parametrize("bits", [4, 8, 12, 16])
def test_inputs_that_rightly_repeat_are_no_leak(bits):
    x = (torch.rand(3300, bits) < 0.4).float()
    y, monitor = (x[:, 0] + x[:, 1]).long(), GeneralizationMonitor(train_data="trainer")
    module = Wrapped(nn.Sequential(nn.Linear(bits, 16), nn.ReLU(), nn.Linear(16, 3)))
    fit(monitor, module=module, train=loader(x[:3000], y[:3000]), val=loader(x[3000:], y[3000:]))
    search = monitor.report.overlap.copies
    assert search.found == sum(row in x[:3000].tolist() for row in x[3000:].tolist()) > 10
    assert (monitor.report.leaked, leaks(monitor.report)) == (0, [])


def test_a_sampler_that_repeats_examples_does_not_hide_a_leak():
    train = loader(*blobs(seed=1), sampler=WeightedRandomSampler(torch.ones(200), 600))
    with one_warning("copies"):
        fit(GeneralizationMonitor(), train=train, val=loader(*planted()))


def test_near_copies_are_found_with_train_data_and_the_searched_share_is_told():
    x, y = digits()
    held, labels = x[600:1000].clone(), y[600:1000].clone()
    held[:120], labels[:120] = x[:120] + 0.02 * torch.randn(120, 64), y[:120]
    options = {"train_data": loader(x[:600], y[:600]), "max_samples": 400}
    report = analyzed(digit_classifier(), loader(held, labels), **options)
    assert len([suspect for suspect in leaks(report) if suspect.index < 120]) > 70
    assert len([suspect for suspect in leaks(report) if suspect.index >= 120]) < 4
    assert "67% of the training set was searched" in diagnose(report)[0].message
    assert analyzed(digit_classifier(), loader(x[600:], y[600:]), **options).leaked == 0


@pytest.mark.parametrize("width", [1, 2, 3])
def test_close_neighbours_in_few_dimensions_are_no_near_copies(width):
    train, held = loader(*blobs(2000, width, seed=1)), loader(*blobs(300, width))
    assert analyzed(nn.Linear(width, 3), held, train_data=train, include_input=True).leaked == 0


def test_augmentation_is_noticed():
    def noisy(examples):
        x, y = default_collate(examples)
        return [x + 0.3 * torch.randn_like(x), y]

    for collate in (noisy, None):
        monitor = GeneralizationMonitor(train_data="trainer")
        fit(monitor, train=loader(*blobs(seed=1), collate_fn=collate))
        assert monitor.report.overlap.is_augmented is (collate is noisy)
    with one_warning("30 of 200 held-out inputs are copies"):
        monitor = GeneralizationMonitor(train_data=loader(*blobs(seed=1)))
        fit(monitor, train=loader(*blobs(seed=1), collate_fn=noisy), val=loader(*planted()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8])
def test_a_fingerprint_depends_on_its_example_alone_and_tells_sparse_ones_apart(dtype):
    x = (torch.rand(5000, 3, 33) < 0.05).to(dtype)
    with Counted() as counted:
        whole = Fingerprinter()(x)[()]
    assert counted.waits == 0
    assert torch.equal(whole, torch.cat([Fingerprinter()(part)[()] for part in x.split(7)]))
    assert len(whole.unique()) == len(x.float().unique(dim=0))


def test_signs_alone_tell_inputs_apart():
    x = torch.randn(5000, 64).sign()
    assert len(Fingerprinter()(x)[()].unique()) == 5000


@pytest.mark.parametrize("new_items", [True, False])
def test_all_of_a_models_inputs_must_be_the_same(new_items):
    def step(module, batch):
        return F.cross_entropy(module.net[1](module.net[0](batch[0]) + batch[1]), batch[2])

    users, (x, y), monitor = torch.arange(200), blobs(), GeneralizationMonitor()
    module = Wrapped(nn.ModuleList([nn.Embedding(200, 8), mlp()]), step)
    held = loader(users, blobs(seed=3)[0] if new_items else x, (y + 1) % 3)
    with contextlib.nullcontext() if new_items else one_warning("200 of 200"):
        fit(monitor, module=module, train=loader(users, x, y), val=held)
    assert monitor.report.leaked == (0 if new_items else 1)


def test_a_fault_in_the_search_costs_only_the_search(monkeypatch):
    monkeypatch.setattr(searching.TrainingInputs, "of_the_first_epoch", lambda *_: 1 / 0)
    monitor = GeneralizationMonitor()
    with one_warning("could not look for leaks"):
        fit(monitor)
    assert (monitor.report.leaked, monitor.report.n) == (None, 200)


def test_padding_does_not_change_a_texts_fingerprint():
    ids, found = torch.randint(50, (100, 6)), []
    for padding in ((0, 0), (0, 3), (5, 0)):
        real = F.pad(torch.ones_like(ids), padding)
        batch = {"labels": ids[:, 0], "input_ids": F.pad(ids, padding, value=49)}
        found.append(Fingerprinter()(batch | {"attention_mask": real})["input_ids",].tolist())
    assert found[0] == found[1] == found[2]
    assert len(set(found[0])) == 100


def test_memory_is_bounded_and_the_share_is_told(monkeypatch):
    monkeypatch.setattr(searching, "MAX_FINGERPRINTS", 128)
    with one_warning("32% of the training set was searched"):
        fit(GeneralizationMonitor(), train=loader(*blobs(seed=1)), val=loader(*planted()))


def flipped_digits():
    x, y = (part[600:].clone() for part in digits())
    y[::20] = (y[::20] + 3) % 10
    return x, y


def test_flipped_labels_lead_the_suspects_whether_they_are_kept_or_not():
    x, y = flipped_digits()
    report = analyzed(digit_classifier(), loader(x, y), max_samples=64)
    first = report.suspects[:50]
    assert sum(suspect.index % 20 == 0 for suspect in first) >= 45
    probabilities = digit_classifier()(x).detach().softmax(dim=1)
    for suspect in first:
        p = probabilities[suspect.index]
        assert (suspect.label, suspect.predicted) == (y[suspect.index], p.argmax())
        assert suspect.score == pytest.approx(float(p.max() - p[suspect.label]), abs=1e-5)
    assert [finding.kind for finding in diagnose(report)] == ["mislabeled"]


def test_a_suspects_index_is_the_data_sets_where_the_sampler_tells():
    data = TensorDataset(*flipped_digits())
    plain = analyzed(digit_classifier(), DataLoader(data, 64))
    backwards = DataLoader(data, 64, sampler=range(len(data) - 1, -1, -1))
    found = analyzed(digit_classifier(), backwards).suspects
    assert [s.index for s in found[:20]] == [s.index for s in plain.suspects[:20]]
    shuffled = analyzed(digit_classifier(), DataLoader(data, 64, shuffle=True))
    assert any("place in the pass" in note for note in shuffled.notes)
    assert not any("place in the pass" in note for note in plain.notes)
