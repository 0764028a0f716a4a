import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.helpers import all_notes, analyzed, assert_same_numbers, loader, mlp, names, validated
from tests.networks import Apply, Encoder, Recurrent, ResNet, sentences, with_random_statistics


def images(n=40):
    return torch.randn(n, 3, 32, 32), torch.randint(3, (n,))


def hf_report(net, **columns):
    batches = [
        dict(zip(columns, batch, strict=True)) for batch in loader(*columns.values(), batch_size=16)
    ]
    report = validated(net, batches, lambda module, batch: module(**batch).loss)
    with torch.no_grad():
        assert report.held_out_loss == pytest.approx(net.eval()(**columns).loss.item(), rel=1e-4)
    assert all(row.bound for row in report.layers)
    return report


def test_a_torchvision_style_resnet():
    net, (x, y) = with_random_statistics(ResNet()), images()
    report = validated(net, loader(x, y))
    blocks = [f"net.layer{stage}.{block}" for stage in (1, 2) for block in (0, 1)]
    assert names(report) == ["net.maxpool", *blocks, "net.avgpool", "output"]
    estimates = validated(net, loader(x, y), lipschitz="jacobian")
    for row, estimate in zip(report.layers, estimates.layers, strict=True):
        assert (row.lipschitz_method, estimate.lipschitz_method) == ("spectral", "jacobian")
        assert estimate.lipschitz <= row.lipschitz * (1 + 1e-5)
    inner = validated(net, loader(x, y), layers=["net.layer1.0.conv2"]).layers[0]
    assert (inner.lipschitz_method, inner.lipschitz_spectral) == ("empirical", None)
    assert "no cut" in " ".join(inner.notes)


def test_a_hugging_face_resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2], num_labels=3)
    x, y = images()
    report = hf_report(hf.ResNetForImageClassification(config), pixel_values=x, labels=y)
    assert names(report)[1:5] == [
        f"net.resnet.encoder.stages.{s}.layers.{b}" for s in (0, 1) for b in (0, 1)
    ]
    assert {row.lipschitz_method for row in report.layers} == {"spectral"}


def test_convnext():
    config = hf.ConvNextConfig(hidden_sizes=[8, 16], depths=[2, 1], num_stages=2, num_labels=3)
    x, y = images()
    report = hf_report(hf.ConvNextForImageClassification(config), pixel_values=x, labels=y)
    assert "net.convnext.encoder.stages.0.layers.1" in names(report)
    assert not [name for name in names(report) if "conv" in name.rpartition(".")[2]]
    assert "chose empirical" in all_notes(report)
    assert "layer_norm" in all_notes(report)
    assert report.layers[0].lipschitz_spectral > report.layers[0].lipschitz


TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_labels": 3}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_vision_transformer(attention):
    config = hf.ViTConfig(
        **TINY, intermediate_size=16, image_size=32, patch_size=8, attn_implementation=attention
    )
    x, y = images()
    report = hf_report(hf.ViTForImageClassification(config), pixel_values=x, labels=y)
    assert [name.rpartition(".")[2] for name in names(report)] == [
        "embeddings",
        "0",
        "1",
        "layernorm",
        "output",
    ]
    assert "chose empirical" in all_notes(report)
    assert "attention has no finite" in " ".join(report.notes)


@pytest.mark.parametrize("family", ["DistilBert", "Bert"])
def test_padding_changes_no_number_of_a_text_classifier(family):
    config = getattr(hf, f"{family}Config")(
        **TINY, vocab_size=30, hidden_dim=16, intermediate_size=16, initializer_range=0.3
    )
    net = getattr(hf, f"{family}ForSequenceClassification")(config)
    short, long = (
        hf_report(net, input_ids=ids, attention_mask=(ids != 0).long(), labels=y)
        for ids, y in (sentences(), sentences(padded_to=16))
    )
    assert_same_numbers(short, long, rel=1e-3)
    assert [name.rpartition(".")[2] for name in names(short)[:3]] == ["embeddings", "0", "1"]
    assert "attention has no finite" in all_notes(short)


def masked_mean_diameter(states, ids):
    mask = (ids != 0)[:, :, None]
    return pytest.approx(
        float(torch.pdist((states * mask).sum(1).detach() / mask.sum(1)).max()), 1e-4
    )


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_transformer_encoder(batch_first):
    net, (ids, y) = Encoder(batch_first).eval(), sentences()
    report = validated(net, loader(ids, y))
    assert names(report) == [
        "net.embedding",
        "net.encoder.layers.0",
        "net.encoder.layers.1",
        "output",
    ]
    assert_same_numbers(
        report, validated(net, loader(*sentences(padded_to=14), batch_size=7)), 1e-3
    )
    tokens = net.embedding(ids if batch_first else ids.T)
    states = net.encoder.layers[0](tokens, src_key_padding_mask=ids == 0)
    states = states if batch_first else states.transpose(0, 1)
    assert report["net.embedding"].diameter == masked_mean_diameter(net.embedding(ids), ids)
    assert report["net.encoder.layers.0"].diameter == masked_mean_diameter(states, ids)
    assert "attention has no finite" in all_notes(report)


def test_a_square_sequence_first_batch_is_never_misread():
    net = Encoder(batch_first=False)
    square, plain = (validated(net, loader(*sentences(), batch_size=size)) for size in (10, 32))
    assert len(square.layers) >= 3
    for row in square.layers:
        assert row.wasserstein == pytest.approx(plain[row.name].wasserstein, rel=1e-3)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("packed", [True, False])
def test_recurrent_networks(kind, batch_first, packed):
    net, (ids, y) = Recurrent(kind, batch_first, packed), sentences()
    report = validated(net, loader(ids, y))
    assert names(report) == ["net.embedding", "net.rnn", "output"]
    assert_same_numbers(report, validated(net, loader(*sentences(padded_to=13))), 1e-3)
    states = net.rnn(net.embedding(ids if batch_first else ids.T))[0]
    states = states if batch_first else states.transpose(0, 1)
    assert report["net.rnn"].diameter == masked_mean_diameter(states, ids)


def test_a_loader_that_gives_time_first():
    net = Apply(lambda x, rnn, head: head(rnn(x)[0][-1]), nn.GRU(4, 6), nn.Linear(6, 3))
    x, y = torch.randn(90, 5, 4), torch.randint(3, (90,))
    report = validated(net, [(part.transpose(0, 1), labels) for part, labels in loader(x, y)])
    assert (report.n, names(report)) == (90, ["net.parts.0", "output"])
    assert "no padding mask" in all_notes(report)


def test_a_frozen_backbone_and_functional_activations():
    net = mlp()
    net[0].requires_grad_(False)
    functional = Apply(lambda x, a, b, c: c(F.relu(b(a(x).relu()))), *net[::2])
    report = validated(functional)
    assert names(report) == ["net.parts.0", "net.parts.1", "output"]
    assert report.layers[0].lipschitz == pytest.approx(analyzed()["1"].lipschitz)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_part_is_an_unknown_step():
    net = mlp()
    report = analyzed(nn.Sequential(*net[:2], torch.jit.script(net[2]), *net[3:]))
    assert names(report) == ["1", "3", "output"]
    assert [row.lipschitz_spectral is None for row in report.layers] == [True, False, False]
