"""MSN's published weights, in the authors' layout and in that of transformers."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from trainers import scrambled

import fewlabel
from fewlabel.data.cache.decoded import DecodedImages
from fewlabel.models.bundle import load_bundle
from fewlabel.recipes.build import build_trainer
from fewlabel.recipes.recipe import complete_recipe
from fewlabel.runtime.hardware import select_hardware

REFERENCE = json.loads((Path(__file__).parent / "reference" / "msn_checkpoint.json").read_text())
ITS_HEAD = {"msn.head": [64, 64, 16], "msn.prototypes": 10}


@pytest.fixture
def published(tmp_path):
    """The reference's checkpoint file, and the inputs by size."""
    random, weights = np.random.RandomState(1), {}
    for name, shape in REFERENCE["shapes"].items():
        around_one = name.endswith("running_var") or (name.endswith("weight") and len(shape) == 1)
        weights[name] = torch.from_numpy(0.1 * random.standard_normal(shape) + around_one)
    inputs = {px: torch.from_numpy(random.standard_normal((2, 3, px, px))) for px in (32, 16)}
    weights |= {f"module.fc.bn{n}.num_batches_tracked": torch.tensor(7) for n in (1, 2)}
    content = {"target_encoder": weights, "prototypes": torch.ones(10, 16), "epoch": 800, "lr": 0.1}
    torch.save(content, tmp_path / "vit.pth.tar")
    return tmp_path / "vit.pth.tar", inputs


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def assert_matches(ours, name):
    expected = torch.tensor(REFERENCE[name], dtype=torch.float64)
    torch.testing.assert_close(ours, expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("size", [32, 16])
def test_the_reference_features(size, published, float64):
    path, inputs = published
    assert_matches(load_bundle(path).encoder(inputs[size]), f"features_{size}px")


def test_training_continues_with_the_published_head(published, float64):
    path, inputs = published
    msn = build_trainer(
        complete_recipe(ITS_HEAD, method="msn", from_scratch=False),
        load_bundle(path),
        DecodedImages(np.zeros((4, 8, 8, 3), np.uint8), np.full((4, 2), 8)),
        batch_size=2,
        hardware=select_hardware("cpu", "float32"),
        seed=0,
    ).method.eval()
    assert_matches(msn.head(msn.encoder(inputs[32])), "head_output_32px")
    assert_matches(msn.target_head(msn.target_encoder(inputs[32])), "head_output_32px")
    assert (msn.prototypes == 1).all()


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [(ITS_HEAD, "own head"), (ITS_HEAD | {"equivariance": 1}, "own head"), ({}, "a new one")],
)
def test_a_checkpoint_is_a_model(settings, phrase, published, data, tmp_path, capsys):
    path, _ = published
    assert fewlabel.evaluate(path, data / "train", data / "test", shots=1).image_size == 32
    assert fewlabel.pretrain(
        data / "train", tmp_path / "run", init=path, steps=2, set=settings
    ).loss
    assert phrase in capsys.readouterr().err


def test_a_checkpoint_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"target_encoder": Payload()}, tmp_path / "bad.pth.tar")
    with pytest.raises(fewlabel.InputError, match="more than tensors"):
        fewlabel.load(tmp_path / "bad.pth.tar")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["ViTMSNModel", "ViTMSNForImageClassification"])
@pytest.mark.parametrize("pickled", [False, True])
def test_a_transformers_folder(kind, pickled, tmp_path):
    sizes = {"hidden_size": 48, "num_attention_heads": 3, "intermediate_size": 96}
    config = transformers.ViTMSNConfig(**sizes, num_hidden_layers=2, image_size=32, patch_size=8)
    theirs = scrambled(getattr(transformers, kind)(config))
    theirs.save_pretrained(tmp_path)
    if pickled:  # as on the hub
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    images = torch.randn(2, 3, 32, 32)
    expected = theirs.base_model(images).last_hidden_state[:, 0]
    torch.testing.assert_close(load_bundle(tmp_path).encoder(images), expected, atol=2e-5, rtol=0)
