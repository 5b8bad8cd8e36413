"""Suggesting, teaching, calibrating and estimating, on embeddings whose truth is known."""

import pytest
import torch
from learners import cross_validate, self_training

from fewlabel.classify import graph, suggest
from fewlabel.classify.alarm import with_alarm
from fewlabel.classify.calibration import inverse_temperature
from fewlabel.classify.estimate import measure
from fewlabel.classify.final import fit_and_estimate
from fewlabel.classify.folds import folds
from fewlabel.classify.neighbours import nearest
from fewlabel.classify.retrieval import is_clearly_better, retrieval_map
from fewlabel.classify.suggest import rows_to_label
from fewlabel.losses.numerics import unit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def blobs(counts, noise=1.0, width=16):
    """Class k lies along axis k. The rows are shuffled."""
    numbers = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    numbers = numbers[torch.randperm(len(numbers))]
    features = 3 * torch.eye(width)[numbers] + noise * torch.randn(len(numbers), width)
    return features, [str(number) for number in numbers.tolist()]


def test_suggestions_cover_rare_classes():
    features, labels = blobs([1000, 100, 10], noise=0.3)
    rows = rows_to_label(features, [], 20, seed=0)
    assert len(set(rows)) == 20 and {labels[row] for row in rows} == {"0", "1", "2"}
    assert rows == rows_to_label(features, [], 20, seed=0)


def test_suggestions_find_a_class_that_has_no_label():
    known, known_labels = blobs([10, 10], noise=0.3)
    features, labels = blobs([300, 300, 30], noise=0.3)
    rows = rows_to_label(torch.cat([known, features]), known_labels, 3, seed=0)
    assert min(rows) >= 20 and "2" in [labels[row - 20] for row in rows]


def test_a_kind_too_rare_for_the_sample_is_suggested_once(monkeypatch):
    monkeypatch.setattr(suggest, "_SAMPLE", 600)
    features, labels = blobs([20_000] * 4 + [10], noise=0.2)
    odd = labels.index("0")
    features[odd] = 3 * torch.eye(features.shape[1])[-1]  # unlike any other, so of no kind
    rows = rows_to_label(features, [], 30, seed=0)
    (found,) = (row for row in rows if labels[row] == "4")
    assert len(set(rows)) == 30 and odd not in rows
    later = rows_to_label(features, ["4"], 30, seed=0, labelled=[found])
    assert {labels[row] for row in later} == {"0", "1", "2", "3"}


@pytest.mark.parametrize("count", [9, 2000])
def test_identical_images_still_give_distinct_suggestions(count, monkeypatch):
    monkeypatch.setattr(suggest, "_SAMPLE", 600)
    assert len(set(rows_to_label(torch.ones(count, 4), [], 8, seed=0))) == 8


@pytest.mark.parametrize("sizes", [[300, 300, 300], [1000, 100, 20]])
def test_unlabelled_images_help_whatever_the_class_sizes(sizes):
    unlabelled, (test, truth), gains = blobs(sizes)[0], blobs(sizes), []
    for _ in range(6):
        features, labels = blobs([2, 2, 2])
        plain, taught = (self_training(features, labels, pool).fit() for pool in (None, unlabelled))
        scores = [measure(each.predict(test), truth).accuracy for each in (plain, taught)]
        gains.append(scores[1] - scores[0])
    assert sum(gains) / 6 > 0.02


def test_a_held_out_label_reaches_nothing():
    (features, labels), unlabelled = blobs([5, 5, 5]), blobs([60] * 3)[0]
    fold = folds(labels, None, seed=0)[0]
    wrong = ["0" if row in fold.held else label for row, label in enumerate(labels)]
    assert torch.equal(
        *(self_training(features, each, unlabelled).logits([fold])[0] for each in (labels, wrong))
    )


def test_the_search_by_cells_finds_the_true_neighbours(monkeypatch):
    vectors = unit(blobs([200] * 16, noise=0.5)[0])
    exact = nearest(vectors, k=graph.NEIGHBOURS)[1]
    monkeypatch.setattr(graph, "_MOST_EXACT", 1000)
    monkeypatch.setattr(graph, "_CELL_SIZE", 100)
    assert (graph.find_neighbours(vectors)[1] == exact).float().mean() > 0.98


def calibration_error(confidences, right, bins=15):
    """The expected gap between confidence and accuracy, over bins of equal width."""
    own = (confidences * bins).long().clamp(max=bins - 1)
    return torch.zeros(bins).index_add_(0, own, confidences - right.float()).abs().sum() / len(own)


def test_calibration_finds_the_true_temperature_and_never_certainty():
    logits = 2 * torch.randn(4000, 5)
    truth = torch.multinomial(logits.softmax(dim=1), 1)[:, 0]
    assert inverse_temperature(4 * logits, truth, images=4000) == pytest.approx(0.25, rel=0.1)
    clear = 5 * torch.eye(2).repeat(5, 1)
    factor = inverse_temperature(clear, clear.argmax(dim=1), images=10)
    assert (factor * clear).softmax(dim=1).max() == pytest.approx(11 / 12, abs=0.01)


def test_the_saved_classifier_is_calibrated():
    """One draw's error is 0.045, give or take 0.025, so the mean of several is bounded."""
    (test, truth), errors = blobs([500] * 4, noise=1.6), []

    def error(classifier):
        right = torch.tensor([*map(str.__eq__, classifier.predict(test), truth)])
        return calibration_error(classifier.probabilities(test).amax(dim=1), right)

    for _ in range(6):
        learner = self_training(*blobs([60] * 4, noise=1.6))
        fitted = fit_and_estimate(learner, seed=0, curve=False)
        errors.append([error(fitted.classifier), error(learner.fit())])
    calibrated, plain = torch.tensor(errors).mean(dim=0)
    assert calibrated < 0.065 and plain > 0.09


def test_the_learning_curve_rises():
    curve = fit_and_estimate(self_training(*blobs([60] * 4, noise=1.6)), seed=0).curve
    assert [point.labels for point in curve] == [48, 96, 192]
    assert curve[0].accuracy < curve[-1].accuracy


def test_the_saved_classifier_knows_a_stranger():
    false_alarms = []
    for _ in range(40):  # a threshold from 80 images varies by about 2.5 points
        learner = self_training(*blobs([20] * 4, noise=0.4))
        classifier = with_alarm(learner.fit(), learner.features)
        false_alarms.append(classifier.unfamiliar(blobs([100] * 4, noise=0.4)[0]).float().mean())
        assert classifier.unfamiliar(blobs([0] * 9 + [100], noise=0.4)[0]).all()
    assert torch.stack(false_alarms).mean() < 0.06


def test_a_learnt_encoder_must_win_by_more_than_luck():
    numbers, labels = torch.arange(50) % 10, [*"0123456789"] * 5

    def wins(noise):
        def features(noise):
            return 3 * torch.eye(16)[numbers] + noise * torch.randn(50, 16)

        return sum(is_clearly_better(features(noise), features(1.0), labels) for _ in range(100))

    assert wins(1.15) < 10 and wins(1.0) < 35 and wins(0.7) > 90
    assert is_clearly_better(torch.randn(2, 4), torch.randn(2, 4), ["a", "b"])


def test_related_images_stay_on_one_side_of_every_split():
    """Each patient's images are alike, and say nothing of the class."""
    groups = [number // 6 for number in range(120)]
    labels = [str(group % 2) for group in groups]
    features = torch.randn(20, 32)[groups] + 0.35 * torch.randn(120, 32)
    for fold in folds(labels, groups, seed=0):
        assert not {groups[row] for row in fold.held} & {groups[row] for row in fold.rest}
    leaky, honest = (cross_validate(features, labels, seed=0, groups=g) for g in (None, groups))
    assert leaky.accuracy > 0.95 and honest.low < 0.5 < honest.high
    assert honest.high - honest.low > 0.3  # as for twenty patients, not 120 images
    assert retrieval_map(features, labels, groups) < 0.55 < retrieval_map(features, labels)
    assert cross_validate(features, labels, seed=0, groups=labels) is None
