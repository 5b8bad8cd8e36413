"""Wide and tall images are seen whole where that serves the labels."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import fewlabel
from fewlabel.models.bundle import load_bundle

pytestmark = pytest.mark.usefixtures("five_folds")
LABELS = ["a", "b"] * 10


def strips(*, subject_at, distracting=False):
    """Images of 16 by 80 whose class is the colour of one square."""
    random = np.random.default_rng(0)
    images = random.normal(128, 10, (20, 16, 80, 3)).astype(np.uint8)
    for number, image in enumerate(images):
        if distracting:
            image[:, :32], image[:, 48:] = random.integers(256, size=(2, 3))
        image[2:14, subject_at + 2 : subject_at + 14] = (
            (200, 90, 90) if number % 2 else (90, 90, 200)
        )
    return images


def fit(images, out, dinov2, **options):
    options = {"steps": 0, "image_size": 16, "report": False} | options
    return fewlabel.fit(images, LABELS, out, init=dinov2, precision="float32", **options)


@pytest.mark.parametrize("turn", [lambda wide: wide, lambda wide: wide.swapaxes(1, 2)])
def test_a_subject_outside_the_central_square_is_seen(turn, tmp_path, dinov2):
    images = turn(strips(subject_at=0))
    assert fit(images, tmp_path, dinov2).estimate.accuracy == 1
    assert fewlabel.predict(tmp_path, images).labels == LABELS


def test_the_central_square_stays_where_the_rest_distracts(tmp_path, dinov2):
    assert fit(strips(subject_at=32, distracting=True), tmp_path, dinov2).estimate.accuracy == 1
    assert "whole" not in json.loads((tmp_path / "model.json").read_text())["preprocessing"]


def test_new_labels_keep_a_joined_models_framing(tmp_path, dinov2, monkeypatch, no_spare_time):
    images = np.concatenate([strips(subject_at=32) + shade for shade in range(5)])
    for name, init, length in [
        ("a", dinov2, {"budget": "20s"}),
        ("b", tmp_path / "a", {"steps": 0}),
    ]:
        is_whole = name == "b"
        monkeypatch.setattr("fewlabel.pipeline.framing._is_whole_better", lambda *_, w=is_whole: w)
        options = {"init": init, "image_size": 16, "report": False} | length
        fewlabel.fit(images, LABELS + [None] * 80, tmp_path / name, **options)
        bundle = load_bundle(tmp_path / name)
        assert bundle.members and not bundle.preprocessing.whole


def test_a_resumed_run_learns_from_and_keeps_the_whole(tmp_path, dinov2, signal_at, monkeypatch):
    options = {"steps": 3, "set": {"msn.head": [8, 4], "msn.prototypes": 4}, "report": True}
    signal_at(1, 2)
    with pytest.raises(KeyboardInterrupt):
        fit(strips(subject_at=0), tmp_path, dinov2, **options)
    monkeypatch.undo()
    monkeypatch.setattr("fewlabel.pipeline.framing._is_whole_better", lambda *_: False)
    result = fit(strips(subject_at=0), tmp_path, dinov2, **options)
    assert result.learnt.estimate.accuracy == 1 and result.report
    preprocessing = load_bundle(tmp_path).preprocessing
    assert preprocessing.as_seen(np.array([[16, 80]])).tolist() == [[80, 80]]


@pytest.mark.parametrize("format", ["timm", "transformers"])
def test_an_export_prepares_images_as_the_model_does(format, tmp_path, dinov2):
    images = strips(subject_at=0)
    fit(images, tmp_path / "run", dinov2)
    fewlabel.export(tmp_path / "run", out := tmp_path / "out", format=format)
    picture = Image.fromarray(images[0])
    if format == "timm":
        import timm

        model = timm.create_model(f"local-dir:{out}")
        pixels = timm.data.create_transform(**timm.data.resolve_data_config(model=model))(picture)
    else:
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(out)
        pixels = processor(picture, return_tensors="pt").pixel_values[0]
    ours = torch.from_numpy(
        fewlabel.embed(tmp_path / "run", images[:1], precision="float32").embeddings
    )
    with torch.no_grad():
        theirs = load_bundle(tmp_path / "run").encoder.eval()(pixels[None])
    torch.testing.assert_close(theirs, ours, atol=0.02, rtol=0)
