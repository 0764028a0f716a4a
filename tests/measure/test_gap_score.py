import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.kernel_ridge import KernelRidge

from lightning_gendim.measure import gap_score
from tests.helpers import all_notes, analyzed, blobs, digits, loader, mlp, train_on


def test_guessed_labels_rank_classes_as_scikit_learns_kernel_ridge_does():
    x, y = (part[:500] for part in digits())
    among, to_train = (torch.cdist(part.double(), x[:300].double()) for part in (x[:300], x[300:]))
    kernel, to_kernel = (np.exp(-(d / among.median()).numpy()) for d in (among, to_train))
    ridge = KernelRidge(0.03, kernel="precomputed").fit(kernel, F.one_hot(y[:300]).numpy() - 0.1)
    guesses = gap_score.guessed_labels(among, to_train, y[:300], 10)
    assert guesses.argmax(dim=1).tolist() == ridge.predict(to_kernel).argmax(axis=1).tolist()
    assert guesses.sum(dim=1).tolist() == pytest.approx([1] * 200)


@pytest.mark.slow
def test_the_score_follows_the_gap_and_reads_no_held_out_label():
    x, y = digits()
    y = torch.where(torch.rand(len(y)) < 0.2, torch.randint_like(y, 10), y)
    train, scores, gaps = loader(x[:800], y[:800]), [], []
    for steps in (30, 150, 500):
        net = train_on(mlp(64, 128, 10), x[:800], y[:800], steps)
        labelled = analyzed(net, loader(x[800:], y[800:]), train_data=train)
        unlabelled = analyzed(net, loader(x[800:]), train_data=train)
        assert unlabelled.error is None
        bare = analyzed(net, list(x[800:].split(32)), train_data=train)
        column = analyzed(net, loader(x[800:]), train_data=loader(x[:800], y[:800, None]))
        assert bare.gap_score == column.gap_score == unlabelled.gap_score
        assert unlabelled.gap_score == pytest.approx(labelled.gap_score)
        assert unlabelled.gap_score_formula == gap_score.WITH_TRAINING_DATA
        scores.append(labelled.gap_score)
        gaps.append(labelled.gap)
    assert scores == sorted(scores)
    assert scores[-1] == pytest.approx(gaps[-1], rel=0.3)


def test_a_feature_extractor_gets_no_score_from_training_labels():
    report = analyzed(mlp(8, 16, 32), loader(blobs()[0]), train_data=loader(*blobs(seed=1)))
    assert report.gap_score is None
    assert "do not predict labels" in all_notes(report)
