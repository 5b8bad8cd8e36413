import numpy as np
import pytest
import torch
from learners import cross_validate
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score, top_k_accuracy_score
from sklearn.neighbors import KNeighborsClassifier

from fewlabel.classify.estimate import measure, top5_accuracy, top_classes
from fewlabel.classify.neighbours import knn_votes
from fewlabel.classify.probe import PENALTY, fit_probe
from fewlabel.classify.retrieval import retrieval_map
from fewlabel.losses.numerics import unit
from fewlabel.results import wilson


def blobs(per_class, classes=4, spread=0.6, seed=0):
    numbers = torch.arange(classes).repeat(per_class)
    noise = torch.randn(len(numbers), 12, generator=torch.Generator().manual_seed(seed))
    return 3 + torch.eye(12)[numbers] + spread * noise, [f"c{n}" for n in numbers.tolist()]


@pytest.mark.parametrize("classes", [2, 4])
def test_the_probe_minimises_the_protocols_objective(classes):
    features, labels = blobs(20, classes)
    weight = fit_probe(features, labels).weight.requires_grad_()
    logits = unit(features - features.mean(0)) @ weight.T
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([int(n[1]) for n in labels]))
    (loss + PENALTY / len(labels) / 2 * weight.square().sum()).backward()
    assert weight.grad.abs().max() < 1.5e-4


def test_uneven_labels_do_not_split_the_common_class():
    (features, labels), (queries, truth) = blobs(45, 2, 0.25), blobs(200, 2, 0.25, seed=1)
    rows = [row for row, label in enumerate(labels) if label == "c0" or row < 10]
    classifier = fit_probe(features[rows], [labels[row] for row in rows])
    assert measure(classifier.predict(queries[::2]), truth[::2]).accuracy > 0.97


def test_the_protocols_centre_on_the_plain_mean():
    features, labels = blobs(9)
    labels[1] = labels[0]
    assert torch.equal(fit_probe(features, labels, plain_mean=True).mean, features.mean(dim=0))


def test_a_probe_that_has_not_converged_says_so(monkeypatch):
    monkeypatch.setattr("fewlabel.classify.probe._MOST_ROUNDS", 2)
    with pytest.warns(UserWarning, match="converge"):
        fit_probe(*blobs(20))


def test_the_probe_ignores_scale():
    (features, labels), (queries, _) = blobs(5), blobs(50, seed=1)
    plain = fit_probe(features, labels).predict(queries)
    assert fit_probe(100 * features, labels).predict(100 * queries) == plain


@pytest.mark.parametrize("chunk", [1, 1000, 1 << 24])
def test_knn_matches_scikit_learn_at_any_chunk_size(chunk):
    (known, labels), (queries, _) = blobs(30), blobs(20, seed=1)
    theirs = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
    expected = theirs.fit(known - 3, labels).predict(queries - 3).tolist()
    votes = knn_votes(known - 3, labels, queries - 3, chunk_similarities=chunk)
    assert top_classes(votes, sorted(set(labels))) == expected


def test_an_image_can_be_kept_from_voting_for_itself():
    features, labels = torch.tensor([[1.0, 0], [1, 0.1], [0, 1]]), ["a", "b", "c"]
    votes = knn_votes(features, labels, features, leave_own_out=True, chunk_similarities=3)
    assert top_classes(votes, labels) == ["b", "a", "b"]


def test_top5_matches_scikit_learn():
    scores = torch.randn(200, 9, generator=torch.Generator().manual_seed(0))
    classes = list("abcdefghi")
    truth = (classes * 23)[:200]
    assert top5_accuracy(scores, classes, truth) == pytest.approx(
        top_k_accuracy_score(truth, scores.numpy(), k=5)
    )


@pytest.mark.parametrize("right", [0, 37, 50])
def test_wilson_matches_scipy(right):
    ours, theirs = wilson(right / 50, 50), binomtest(right, 50).proportion_ci(method="wilson")
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs), abs=1e-6)


def test_the_interval_usually_holds_the_truth():
    queries, truth = blobs(500, seed=999)
    held = 0
    for seed in range(40):
        features, labels = blobs(8, seed=seed)
        estimate = cross_validate(features, labels, seed=0)
        accuracy = measure(fit_probe(features, labels).predict(queries), truth).accuracy
        held += estimate.low <= accuracy <= estimate.high
    assert held >= 36


def test_meaningless_features_are_not_flattered():
    features = torch.randn(40, 200, generator=torch.Generator().manual_seed(0))
    assert cross_validate(features, list("abcd") * 10, seed=0).accuracy < 0.45


def test_one_label_a_class_gives_no_estimate():
    assert cross_validate(*blobs(1), seed=0) is None
    assert retrieval_map(*blobs(1)) is None


def test_separation_is_mean_average_precision():
    features, labels = blobs(6)
    vectors, labels_array = unit(features - features.mean(0)).numpy(), np.array(labels)
    expected = [
        average_precision_score(
            np.delete(labels_array == label, i), np.delete(vectors @ vectors[i], i)
        )
        for i, label in enumerate(labels)
    ]
    assert retrieval_map(features, labels) == pytest.approx(np.mean(expected), abs=1e-6)


def test_balanced_accuracy_shows_a_missed_rare_class():
    score = measure(["a"] * 10, ["a"] * 9 + ["b"])
    assert (score.accuracy, score.balanced_accuracy, score.count) == (0.9, 0.5, 10)
