"""The alarm is set on what each image would get if it were new."""

import pytest
import torch
import torch.nn.functional as F

from fewlabel.classify.alarm import left_out_misfit, with_alarm
from fewlabel.models.classifier import Alarm, Classifier

UNSET = None, None, None  # what an alarm needs only to ring


def test_leaving_out_in_closed_form_equals_fitting_again():
    features = torch.randn(40, 60, generator=torch.Generator().manual_seed(0)).double()
    classes = torch.tensor([0] * 30 + [1] * 9 + [2])

    def fitted(rows):
        centred = features[rows] - (centre := features[rows].mean(dim=0))
        covariance = centred.T @ centred / len(features) + 0.1 * torch.eye(60)
        whitening = torch.linalg.cholesky(covariance.inverse())
        means = [centred[classes[rows] == own].mean(dim=0) for own in classes[rows].unique()]
        return Alarm(centre, whitening, torch.stack(means) @ whitening, *UNSET)

    every = torch.arange(len(features))
    expected = torch.cat([fitted(every != row).signals(features[row, None]) for row in every])
    centred = features - features.mean(dim=0)
    found = left_out_misfit(centred @ fitted(every).whitening, F.one_hot(classes))
    torch.testing.assert_close(found, expected[:, 1].float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("directions", [None, 64])
def test_the_rate_of_false_alarms_holds_with_as_many_features_as_images(directions):
    generator = torch.Generator().manual_seed(0)
    spreads = torch.arange(1, 501) ** -0.3
    known, new = (torch.randn(3000, 500, generator=generator) * spreads).split([500, 2500])
    classifier = Classifier(("a", "b", "c"), torch.zeros(500), torch.eye(3, 500))
    rings = with_alarm(classifier, known, directions=directions).unfamiliar(new)
    assert 0.03 < rings.float().mean() < 0.07


@pytest.mark.parametrize(
    ("counts", "pooled"),
    [((60, 1, 59), (60, 60)), ((6, 30, 5), (11, 30)), ((4, 4, 4), (12,)), ((12, 10, 11),) * 2],
)
def test_no_saved_row_stands_for_one_image_and_its_own_images_are_no_drift(counts, pooled):
    generator = torch.Generator().manual_seed(0)
    classes = torch.arange(3).repeat_interleave(torch.tensor(counts))
    features = (
        6 * torch.eye(3, 200)[classes] + torch.randn(len(classes), 200, generator=generator) / 2
    )
    classifier = with_alarm(
        Classifier(("a", "b", "c"), torch.zeros(200), torch.eye(3, 200)), features
    )
    alarm = classifier.alarm
    assert alarm.known is None and len(alarm.classes) == len(pooled)
    whitened = (features - alarm.centre) @ alarm.whitening
    assert torch.cosine_similarity(whitened[:, None], alarm.classes, dim=2).max() < 0.9
    assert not alarm.has_drifted(classifier.unfamiliar(features))


def test_one_unfamiliar_image_is_no_drift():
    alarm = Alarm(torch.zeros(1), torch.eye(1), torch.eye(1), *UNSET)
    assert not alarm.has_drifted(torch.tensor([True]))
    assert alarm.has_drifted(torch.tensor([True] * 5))
