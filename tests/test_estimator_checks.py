"""scikit-learn's own checks of an estimator."""

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from fewlabel import FewLabelClassifier

pytestmark = pytest.mark.usefixtures("five_folds")


@parametrize_with_checks([FewLabelClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_frames_features_are_noted_and_minus_one_is_not_scored():
    frame = pd.DataFrame(np.tile(np.eye(2), (6, 1)), columns=["a", "b"]).assign(note="x")
    estimator = FewLabelClassifier().fit(frame, [0, 1] * 4 + [-1] * 4)
    assert estimator.n_features_in_ == 2 and estimator.feature_names_in_.tolist() == ["a", "b"]
    assert estimator.classes_.tolist() == [0, 1] and estimator.score(frame, [-1, 1] * 6) == 1
