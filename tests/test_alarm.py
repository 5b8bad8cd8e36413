"""The alarm is set on what each image would get if it were new."""

import pytest
import torch
import torch.nn.functional as F

from fewlabel.classify.alarm import left_out_signals, with_alarm
from fewlabel.losses.numerics import unit
from fewlabel.models.classifier import Alarm, Classifier


def test_leaving_out_in_closed_form_equals_fitting_again():
    features = torch.randn(40, 60, generator=torch.Generator().manual_seed(0)).double()
    classes = torch.tensor([0] * 30 + [1] * 9 + [2])

    def fitted(rows):
        centred = features[rows] - (centre := features[rows].mean(dim=0))
        covariance = centred.T @ centred / len(features) + 0.1 * torch.eye(60)
        whitening = torch.linalg.cholesky(covariance.inverse())
        means = [centred[classes[rows] == own].mean(dim=0) for own in classes[rows].unique()]
        return Alarm(centre, whitening, unit(centred), torch.stack(means) @ whitening)

    every = torch.arange(len(features))
    expected = torch.cat([fitted(every != row).signals(features[row, None]) for row in every])
    centred = features - features.mean(dim=0)
    found = left_out_signals(unit(centred), centred @ fitted(every).whitening, F.one_hot(classes))
    torch.testing.assert_close(found[:, [0, 2]], expected[:, [0, 2]], rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(found[:, 1], expected[:, 1], rtol=0, atol=0.04)  # the centre stays


@pytest.mark.parametrize("directions", [None, 64])
def test_the_rate_of_false_alarms_holds_with_as_many_features_as_images(directions):
    generator = torch.Generator().manual_seed(0)
    spreads = torch.arange(1, 501) ** -0.3
    known, new = (torch.randn(3000, 500, generator=generator) * spreads).split([500, 2500])
    classifier = Classifier(("a", "b", "c"), torch.zeros(500), torch.eye(3, 500))
    rings = with_alarm(classifier, known, directions=directions).unfamiliar(new)
    assert 0.03 < rings.float().mean() < 0.07


def test_one_unfamiliar_image_is_no_drift():
    alarm = Alarm(torch.zeros(1), torch.eye(1))
    assert not alarm.has_drifted(torch.tensor([True]))
    assert alarm.has_drifted(torch.tensor([True] * 5))
