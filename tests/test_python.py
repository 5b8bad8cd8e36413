"""What other programs build on: the loaded model, the estimator and the parts."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import fewlabel
from fewlabel import FewLabelClassifier
from fewlabel.parts import Augmentation, SupportSet, make_views, msn_loss, nnclr_loss

pytestmark = pytest.mark.usefixtures("five_folds")


@pytest.fixture(scope="module")
def paths(data):
    return sorted((data / "train").glob("*/*"), key=lambda path: path.name[-6:])


def arrays(paths):
    return np.stack([np.asarray(Image.open(path)) for path in paths])


@pytest.mark.parametrize(
    ("classes", "missing"), [([2, 10, 1], -1), (["x", "y", "z"], None), (["x", "y", "z"], "-1")]
)
def test_the_estimator_keeps_the_callers_classes(classes, missing, paths, dinov2, tmp_path):
    kinds = sorted({path.parent.name for path in paths})
    y = np.array([classes[kinds.index(path.parent.name)] for path in paths[:9]] + [missing] * 39)
    model = FewLabelClassifier(init=dinov2, steps=0, out=tmp_path / "run").fit(paths, y)
    assert model.classes_.tolist() == sorted(classes) and model.result_.labelled == 9
    assert model.predict(paths[:9]).tolist() == y[:9].tolist() and model.score(paths, y) == 1

    loaded = fewlabel.load(tmp_path / "run")
    expected, again = loaded.predict(paths), pickle.loads(pickle.dumps(model))
    mixed = [str(paths[0]), *map(Image.open, paths[1:])]
    for images in (paths, arrays(paths), mixed):
        assert loaded.predict(images).labels == expected.labels
        assert again.predict_proba(images).max(axis=1) == pytest.approx(expected.confidences)


def test_the_estimator_works_in_a_pipeline(paths, dinov2):
    y, model = [path.parent.name for path in paths], FewLabelClassifier(init=dinov2, steps=0)
    last = make_pipeline(FunctionTransformer(arrays), model)
    assert (
        is_classifier(last) and len(cross_val_score(last, paths, y, cv=2, error_score="raise")) == 2
    )
    assert make_pipeline(clone(model), KNeighborsClassifier(1)).fit(paths, y).score(paths, y) == 1
    with pytest.raises(NotFittedError):
        model.predict(paths)
    model.fit(paths, y)
    width = model.transform(paths[:1]).shape[1]
    assert model.transform(arrays(paths[:3])[..., 0]).shape == (3, width)
    for wrong, phrase in ((np.ones((4, 64)), "Reshape"), ([paths[0], "gone.png"], "gone.png")):
        with pytest.raises(ValueError, match=phrase):
            model.predict(wrong)


def test_views_of_any_shape_can_leave_an_image_as_it_is():
    images = torch.randint(256, (2, 5, 8, 8), dtype=torch.uint8)
    unchanged = Augmentation(crop_area=(1, 1), horizontal_flip=0, crops_only=True)
    views = make_views(images, 8, count=3, augmentation=unchanged)
    torch.testing.assert_close(views, images.repeat(3, 1, 1, 1) / 255)
    wide = torch.rand(2, 3, 10, 30)
    seeded = [make_views(wide, 6, generator=torch.Generator().manual_seed(0)) for _ in "ab"]
    assert seeded[0].shape == (2, 3, 6, 6) and torch.equal(*seeded)


@pytest.mark.parametrize("method", ["msn", "nnclr"])
def test_the_parts_train_in_a_loop_of_ones_own(method, paths):
    torch.manual_seed(0)
    images = torch.from_numpy(arrays(paths)).permute(0, 3, 1, 2)
    network = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 16), torch.nn.BatchNorm1d(16)
    )
    prototypes, support, losses = torch.randn(8, 16), SupportSet(32, 16), []
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(40):
        views = make_views(images, 8, count=2, augmentation=Augmentation(crops_only=True))
        first, second = network(views).chunk(2)
        if method == "msn":
            loss = msn_loss(second, first, prototypes)
        else:
            loss = nnclr_loss(support.nearest(first), second)
            support.push(first)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert np.mean(losses[-5:]) < 0.8 * np.mean(losses[:2])
