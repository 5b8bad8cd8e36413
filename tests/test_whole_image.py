"""A model sees the whole of each image, near its own shape."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fewlabel
from fewlabel.data.images.origins import InMemory
from fewlabel.data.scan import scan
from fewlabel.features.extract import encoder_inputs
from fewlabel.models.bundle import load_bundle
from fewlabel.runtime.hardware import select_hardware

pytestmark = pytest.mark.usefixtures("five_folds")
LABELS = ["a", "b"] * 10


def strips(*, subject_at):
    """Images of 16 by 80 whose class is the colour of one square."""
    random = np.random.default_rng(0)
    images = random.normal(128, 10, (20, 16, 80, 3)).astype(np.uint8)
    for number, image in enumerate(images):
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


def test_the_outermost_pixels_of_a_square_image_are_seen(tmp_path, dinov2):
    images = np.random.default_rng(0).normal(128, 10, (20, 32, 32, 3)).astype(np.uint8)
    images[::2, :, :2] = (255, 0, 0)
    assert fit(images, tmp_path, dinov2).estimate.accuracy == 1


def test_the_encoder_sees_a_strip_in_its_own_shape(tmp_path, dinov2):
    fit(images := strips(subject_at=0), tmp_path / "run", dinov2, image_size=None, report=True)
    model, seen = load_bundle(tmp_path / "run"), []
    model.plain.encoder.patch_embed.register_forward_pre_hook(
        lambda _, given: seen.append(given[0])
    )
    model.encoder(torch.zeros(1, 3, model.image_size, model.image_size))
    assert seen[0].shape[2:] == (16, 72) and model.image_size == 72
    assert "its heat map" in (tmp_path / "run" / "report.html").read_text()
    fewlabel.export(tmp_path / "run", tmp_path / "model.onnx")  # which checks itself
    assert fewlabel.predict(tmp_path / "run", images).labels == LABELS


def test_new_labels_keep_a_stored_models_crop(tmp_path):
    samples = Path(__file__).parent / "formats"
    images, labels = (samples / "v2-runs" / name for name in ("images.npy", "labels.csv"))
    fewlabel.fit(images, labels, tmp_path, init=samples / "v4-runs/finished", steps=0, report=False)
    assert load_bundle(tmp_path).preprocessing.crop == 0.875


def test_pretraining_keeps_the_papers_crop(tmp_path, dinov2):
    fewlabel.pretrain(strips(subject_at=0), tmp_path, init=dinov2, steps=0)
    assert load_bundle(tmp_path).preprocessing.crop == 0.875


@pytest.mark.parametrize("format", ["timm", "transformers"])
def test_an_export_prepares_images_as_the_model_does(format, tmp_path, dinov2):
    images = strips(subject_at=0)
    fit(images, tmp_path / "run", dinov2)
    fewlabel.export(tmp_path / "run", out := tmp_path / "out", format=format, images=images)
    picture = Image.fromarray(images[0])
    if format == "timm":
        import timm

        model = timm.create_model(f"local-dir:{out}")
        pixels = timm.data.create_transform(**timm.data.resolve_data_config(model=model))(picture)
    else:
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(out)
        pixels = processor(picture, return_tensors="pt").pixel_values[0]
    model = load_bundle(tmp_path / "run")
    ((_, ours),) = encoder_inputs(model, scan(InMemory(images[:1])), select_hardware("cpu"), {})
    torch.testing.assert_close(pixels[None], ours, atol=0.1, rtol=0)
