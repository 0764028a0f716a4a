"""The scripts of examples/paper, on tiny data and tiny random models. Nothing is fetched."""

import importlib
import io
import json
import math
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from examples.paper import data
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

SCRIPTS = ROOT / "examples" / "paper"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]


@pytest.fixture(autouse=True)
def importable_scripts(monkeypatch):
    """timm, which would ask a hub, is absent."""
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setitem(sys.modules, "data", data)
    monkeypatch.setitem(sys.modules, "timm", None)


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


def png(pixels):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG")
    return content.getvalue()


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def noisy_classes(classes, shape, train, test):
    """One pattern a class, under noise that grows with the label: later classes are harder."""
    generator = np.random.default_rng(0)
    patterns, arrays = generator.uniform(96, 160, (classes, *shape)), {}
    for part, count in (("train", train), ("test", test)):
        labels = generator.permutation(np.arange(classes * count) % classes)
        scale = np.linspace(4, 80, classes)[labels].reshape(-1, *[1] * len(shape))
        images = patterns[labels] + scale * generator.normal(size=(len(labels), *shape))
        arrays[f"x_{part}"] = images.clip(0, 255).astype(np.uint8)
        arrays[f"y_{part}"] = labels.astype(np.uint8)
    return arrays


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    np.savez(folder / "mnist.npz", **noisy_classes(10, (6, 6), 60, 30))
    np.savez(folder / "cifar10.npz", **noisy_classes(5, (8, 8, 3), 8, 30))
    np.savez(folder / "cifar100.npz", **noisy_classes(4, (8, 8, 3), 104, 12))
    images = {f"{index}.png": png(pixels) for index, pixels in enumerate(random_bytes(44, 8, 8, 3))}
    rows = [f"{i}.png,{i % 5},{'val' if i < 40 else 'other'}" for i in range(44)]
    table = "\n".join(["path,label,subset", *rows])
    write_zip(folder / "imagenet_small.zip", {**images, "labels.csv": table})
    generator = np.random.default_rng(0)
    with (folder / "mnli_validation.jsonl").open("w") as file:
        for label in [0] * 24 + [1] * 12 + [2] * 4:
            texts = [" ".join(generator.choice(WORDS[5:], size)) for size in (5, 2 + label)]
            row = {"premise": texts[0], "hypothesis": texts[1], "label": label}
            print(json.dumps(row), file=file)
    return folder


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    path = tmp_path_factory.mktemp("resnet")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 32], depths=[2, 1], layer_type="basic", num_labels=5
    )
    transformers.ResNetForImageClassification(config).save_pretrained(path)
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}
    (path / "preprocessor_config.json").write_text(json.dumps(processor))
    return path


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """It always answers "entailment", which is its last label and GLUE's first."""
    transformers = pytest.importorskip("transformers")
    path = tmp_path_factory.mktemp("bert")
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        initializer_range=0.5,
        id2label={0: "CONTRADICTION", 1: "NEUTRAL", 2: "ENTAILMENT"},
    )
    model = transformers.BertForSequenceClassification(config)
    model.classifier.bias.data[2] = 20
    model.save_pretrained(path)
    (path / "vocab.txt").write_text("\n".join(WORDS))
    return path


@pytest.fixture
def run(folder, tmp_path):
    """Runs a script, checks that it drew a figure, and returns its JSON."""

    def run(script, *arguments):
        out = tmp_path / "out"
        importlib.import_module(script).main(
            [*map(str, ("--data", folder, "--out", out, *arguments))]
        )
        with Image.open(out / f"{script}.png") as figure:
            assert np.asarray(figure.convert("L")).std() > 10
        return json.loads((out / f"{script}.json").read_text(), parse_constant=pytest.fail)

    return run


@pytest.fixture
def cifar(resnet):
    return ["--models", resnet, "--pixels", 32, "--datasets", "cifar10"]


def test_fig2_w1_falls_with_n_and_faster_in_fewer_dimensions(run):
    results = run("fig2_convergence", "--bottlenecks", 1, 3, 32, "--sizes", 20, 160, "--epochs", 1)
    line, space, wide = results["models"]
    assert line["dimension"] == pytest.approx(1, abs=0.2)
    assert line["dimension"] < space["dimension"] < wide["dimension"]
    assert line["slope"] < wide["slope"] < 0
    small, large = wide["wasserstein_by_size"]
    assert wide["slope"] == pytest.approx(math.log(large / small) / math.log(8), abs=1e-3)
    assert results["summary"]["r_log_wasserstein_dimension"] > 0.5


def test_fig2_refuses_more_samples_than_there_are(run):
    with pytest.raises(SystemExit, match="at most 300"):
        run("fig2_convergence", "--sizes", 100, 301)


def test_full_changes_only_the_options_that_were_not_given(run):
    results = run("fig2_convergence", "--full", "--bottlenecks", 2, "--sizes", 10, 20)
    assert results["settings"]["epochs"] == 30
    assert results["settings"]["bottlenecks"] == [2]
    assert results["summary"]["r_log_wasserstein_dimension"] is None


def test_fig3_finds_the_noisy_classes(run, cifar):
    results = run("fig3_classes", *cifar, "--epochs", 300)
    [model] = results["classes"]["cifar10"].values()
    assert model["accuracy"] > 0.3
    assert model["gap"][-1] > model["gap"][0]
    for layer in ("output", "sigmoid"):
        assert all(np.diff(model[layer]["radius"][:3]) > 0)
        assert model[layer]["wasserstein"][-1] > 2 * model[layer]["wasserstein"][0]
    expected = np.corrcoef(model["output"]["wasserstein"], model["gap"])[0, 1]
    summary = results["summary"]["cifar10"]["output"]["wasserstein"]
    assert summary["test_minus_train"] == pytest.approx(expected, abs=0.01)
    low, high = summary["validation_minus_test_range"]
    assert low < summary["validation_minus_test"] < high
    first_split = np.corrcoef(model["output"]["wasserstein"], model["paper_gap"])[0, 1]
    assert low - 0.01 < first_split < high + 0.01


def test_both_gaps_follow_their_definitions():
    resnets, fig3 = map(importlib.import_module, ("resnets", "fig3_classes"))
    logits, labels = (
        torch.tensor([[0.0, 0], [0, 1], [0, 0], [3, 0]]),
        torch.tensor([0, 1, 0, 1]),
    )
    identity = torch.nn.Sequential(torch.nn.Identity())
    classifier = resnets.Classifier(identity, None, logits, labels, torch.tensor([0.5, 0.25]))
    easy, hard = math.log1p(math.exp(-1)), math.log1p(math.exp(3))
    assert classifier.gaps == pytest.approx([math.log(2) - 0.5, (easy + hard) / 2 - 0.25])
    assert np.abs(fig3.validation_minus_test(classifier, 0)) == pytest.approx([0, hard - easy])


def test_the_cifar_figures_share_one_cache(run, cifar, tmp_path, monkeypatch):
    arguments = [*cifar, "--epochs", 20]
    results = run("fig3_classes", *arguments)
    fig3, [model] = results["summary"]["cifar10"], results["classes"]["cifar10"].values()
    with monkeypatch.context() as patch:
        patch.setattr("resnets._extract", lambda *_: pytest.fail("the backbone ran again"))
        sweep = run("fig6_9_estimators", *arguments)["summary"]["cifar10"]
        [layers] = run("fig10_layers", *arguments)["summary"].values()

    # Three routes to one number: `analyze` on features, the sweep, and `analyze` on images.
    r = fig3["output"]["dimension"]["test_minus_train"]
    assert sweep["r_with_gap"]["mle"]["20"] == pytest.approx(r, abs=0.01)
    large_k = fig3["output"]["dimension_large_k"]["test_minus_train"]
    assert sweep["r_with_gap"]["mle"]["400"] == pytest.approx(large_k, abs=0.01)
    assert layers["logits"]["dimension_gap"] == pytest.approx(r, abs=0.01)
    assert list(sweep["r_with_gap"]) == ["mle", "tle", "mom"]
    assert sweep["r_with_gap"]["mle"]["400"] != sweep["r_with_gap"]["mle"]["20"]
    assert list(layers) == ["1", "2", "3", "sigmoid", "logits"]
    for ours, theirs in (("sigmoid", "sigmoid"), ("logits", "output")):
        r = np.corrcoef([model[theirs]["dimension"], model[theirs]["wasserstein"], model["gap"]])
        expected = {
            "dimension_wasserstein": r[0, 1],
            "dimension_gap": r[0, 2],
            "wasserstein_gap": r[1, 2],
        }
        assert layers[ours] == pytest.approx(expected, abs=0.01)
    # All are measured, and no layer has another's numbers.
    assert len({r for layer in layers.values() for r in layer.values() if r is not None}) == 15

    run("fig3_classes", *arguments, "--seed", 1)
    assert len(list((tmp_path / "out" / "cache").iterdir())) == 2


def test_full_trains_the_backbone_and_holds_out_100_more_a_class(run, cifar, tmp_path):
    arguments = [*cifar, "--datasets", "cifar100", "--full", "--epochs", 2]
    [layers] = run("fig10_layers", *arguments, "--blocks", 1)["summary"].values()
    assert list(layers) == ["3", "sigmoid", "logits"]
    [path] = (tmp_path / "out" / "cache").iterdir()
    stored = torch.load(path, weights_only=True)
    assert stored["held"][1].bincount().tolist() == [12 + 100] * 4
    fresh = importlib.import_module("resnets").Backbone(str(cifar[1]), 32)
    name, weight = next(fresh.named_parameters())
    assert not torch.equal(stored["backbone"][name].cpu(), weight)


def test_a_model_that_cannot_be_had_is_skipped(run, cifar, resnet, tmp_path, capsys):
    empty = tmp_path / "empty"
    empty.mkdir()
    results = run("fig3_classes", *cifar, "--epochs", 1, "--models", "timm/resnet18", empty, resnet)
    assert list(results["classes"]["cifar10"]) == [str(resnet)]
    assert list(results["skipped"]) == ["timm/resnet18", str(empty)]
    assert "Skipping timm/resnet18: it needs timm: pip install timm" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="none of the models"):
        run("fig3_classes", "--models", "timm/resnet18")


def test_fig4_maps_labels_by_name_and_claims_no_correlation(run, resnet, bert):
    summary = run("fig4_pretrained", "--vision", resnet, "--language", bert)["summary"]
    vision, language = (
        summary["ImageNet"]["models"][str(resnet)],
        summary["MNLI"]["models"][str(bert)],
    )
    assert vision["n"] == language["n"] == 40
    assert language["accuracy"] == pytest.approx(24 / 40)
    assert 1 < language["dimension"] < 3.5
    assert vision["wasserstein"] > 0
    assert summary["ImageNet"]["r_with_accuracy"] is None


def test_fig4_goes_on_without_imagenet(run, folder, bert, tmp_path):
    name = "mnli_validation.jsonl"
    (tmp_path / name).write_bytes((folder / name).read_bytes())
    results = run("fig4_pretrained", "--data", tmp_path, "--language", bert, "--pairs", 16)
    assert list(results["summary"]) == ["MNLI"]
    assert results["summary"]["MNLI"]["models"][str(bert)]["n"] == 16
    assert "cannot be downloaded" in results["skipped"]["ImageNet"]


def test_fig5_measures_the_third_layer_and_is_seeded(run):
    arguments = ["fig5_width", "--widths", 100, 3, "--epochs", 2, "--repeats", 2]
    results = run(*arguments)
    means = results["summary"]["mean_by_width"]
    assert means["3"]["dimension"] < 3.5 < means["100"]["dimension"]
    assert len({one["lipschitz"] for one in results["runs"]}) == 4
    assert run(*arguments)["runs"] == results["runs"]


def test_a_script_runs_from_any_folder(folder, tmp_path):
    arguments = ["--data", folder, "--widths", "10", "--epochs", "1", "--repeats", "1"]
    command = [sys.executable, SCRIPTS / "fig5_width.py", *arguments]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=120)
    assert (tmp_path / "results" / "paper" / "fig5_width.png").exists()
