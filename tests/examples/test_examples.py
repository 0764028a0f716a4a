import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers as hf

from lightning_gendim import Report, load_history
from tests.helpers import ROOT, names


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setenv("PL_GLOBAL_SEED", "0")
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return Report.load("lightning_logs"), capsys.readouterr().out

    return run


def test_quickstart(run_example):
    report, printed = run_example("quickstart.py")
    assert report.error < report.certified_error < 0.1
    assert f"Best layer: {report.best_layer}" in printed
    assert "--logdir lightning_logs" in printed


def test_label_noise_points_to_an_inner_layer(run_example):
    report, printed = run_example("label_noise.py")
    errors = {name: float(error) for name, error in re.findall(r"  (\S+) +([\d.]+)%\n", printed)}
    assert report.best_probe_layer == min(errors, key=errors.get) == "net.1"
    assert errors["output"] > 2 * errors["net.1"]


def test_label_free(run_example):
    report, _ = run_example("label_free.py")
    assert (report.loss, names(report)) == ("none", ["encoder.1#0", "encoder.3#0", "output"])


def test_the_cli_with_yaml(run_example):
    report, _ = run_example(
        "with_cli.py", "fit", "--config", ROOT / "examples/with_cli.yaml", "--trainer.max_epochs=2"
    )
    assert (names(report), report.delta) == (["net.1", "net.5", "output"], 0.01)
    assert report.gap is not None


def test_the_cnn(run_example):
    images = np.random.default_rng(0).integers(256, size=(100, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(100) % 10
    np.savez("cifar10.npz", x_train=images, y_train=labels, x_test=images[::-1], y_test=labels)
    report, _ = run_example("cifar_cnn.py", "--data", ".", "--epochs", 1)
    assert names(report) == ["stages.0", "stages.1", "stages.2", "output"]
    assert report.layers[0].lipschitz_method == "spectral"


def test_the_text_classifier(run_example):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    hf.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained("tiny")
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    hf.BertModel(hf.BertConfig(vocab_size=len(words), **sizes)).save_pretrained("tiny")
    random = np.random.default_rng(0)
    rows = [
        {"sentence": " ".join(random.choice(words[5:], 3 + i % 5)), "label": i % 2}
        for i in range(80)
    ]
    Path("sst2_validation.jsonl").write_text("\n".join(map(json.dumps, rows)))
    report, _ = run_example("text_classifier.py", "--data", ".", "--model", "tiny")
    assert (report.n, report.loss, len(load_history("lightning_logs"))) == (40, "cross_entropy", 2)
    assert "model.bert.encoder.layer.0" in names(report)
