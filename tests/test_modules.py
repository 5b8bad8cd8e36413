"""A user's own torch.nn.Module as the encoder."""

import copy
import json
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.base import clone
from torch import nn
from trainers import scrambled

import fewlabel
from fewlabel.errors import InputError
from fewlabel.models.architectures import with_channels
from fewlabel.models.bundle import load_bundle
from fewlabel.models.tracing import write_module

pytestmark = pytest.mark.usefixtures("five_folds")
SMALL = {"steps": 3, "set": {"msn.head": [8, 4], "msn.prototypes": 4}, "image_size": 16}


class Net(nn.Module):
    """It has a buffer, a constant, a shared layer, sums on sizes and a step in place."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout())
        self.mix = nn.Linear(8, 8)
        self.again, self.offset = self.mix, torch.tensor(0.25)

    def forward(self, images):
        images -= self.offset
        maps = self.stem(images)
        tokens = maps.view(maps.shape[0], 8, maps.shape[2] * maps.shape[3]).mT
        tokens = self.again(F.gelu(self.mix(tokens), approximate="tanh"))
        return tokens.clamp(max=float("inf")).mean(dim=1)


class Around(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.layer, self.compute = nn.Conv2d(3, 4, 3), compute

    def forward(self, images):
        return self.compute(self.layer(images))


def traced(module, folder, size=16):
    write_module(module, folder / "model", image_size=size)
    return load_bundle(folder / "model")


def test_the_graph_computes_what_the_module_does(tmp_path):
    module = scrambled(Net())
    bundle = traced(module, tmp_path)
    for count, size in ((1, 16), (5, 23)):
        images = torch.randn(count, 3, size, size)
        torch.testing.assert_close(bundle.encoder(images), module(images.clone()))
    assert len(list(bundle.encoder.parameters())) == len(list(module.parameters()))
    _, wide = with_channels(bundle.spec, bundle.encoder, 6)
    torch.testing.assert_close(wide(images.repeat_interleave(2, dim=1)), bundle.encoder(images))


def test_a_run_needs_no_code_and_knows_its_module(data, signal_at, tmp_path):
    module, run = scrambled(Net()).train(), tmp_path / "run"
    before = copy.deepcopy(module.state_dict())
    signal_at(1, signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        fewlabel.pretrain(data / "train", run, init=module, **SMALL)
    with pytest.raises(InputError, match="--init was"):
        fewlabel.pretrain(data / "train", run, init=Net(), **SMALL)
    assert fewlabel.pretrain(
        data / "train", run, init=copy.deepcopy(module), **SMALL
    ).resumed_from_step
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert module.training and all(weight.grad is None for weight in module.parameters())
    assert "Net" not in (run / "model.json").read_text()
    tuned = fewlabel.load(run).embed(data / "test").embeddings
    frozen = fewlabel.embed(module, data / "test", image_size=16).embeddings
    assert 0 < np.abs(tuned - frozen).max() < 0.5
    assert fewlabel.export(run, tmp_path / "model.onnx").difference < 1e-4


def test_the_estimator_takes_a_module(data, tmp_path):
    paths = sorted((data / "test").glob("*/*.png"))
    labels = [path.parent.name for path in paths]
    estimator = fewlabel.FewLabelClassifier(
        init=Net(), steps=0, image_size=16, out=tmp_path / "run"
    )
    guesses = clone(estimator).fit(paths, labels).predict(paths)
    assert fewlabel.predict(tmp_path / "run", paths).labels == guesses.tolist()


def test_a_module_that_branches_on_the_size_is_kept_to_one(tmp_path):
    module = Around(lambda maps: maps.relu() if maps.shape[-1] < 40 else maps)
    encoder, images = traced(module, tmp_path).encoder, torch.randn(2, 3, 64, 64)
    assert encoder.has_one_size
    resized = F.interpolate(images, 16, mode="bilinear")
    torch.testing.assert_close(encoder(images), module(resized).mean(dim=(2, 3)))


@pytest.mark.parametrize(
    ("compute", "phrase"),
    [
        (lambda maps: (maps, maps), "returns no tensor"),
        (lambda maps: maps if maps.sum() > 0 else -maps, "no branch on their values"),
        (lambda maps: maps + torch.randn_like(maps), "randomness"),
    ],
)
def test_a_module_that_cannot_be_kept_is_refused(compute, phrase, data):
    with pytest.raises(InputError, match=phrase):
        fewlabel.embed(Around(compute), data / "test", image_size=16)


def test_a_saved_graph_may_name_only_tensor_operations(tmp_path):
    traced(Around(torch.relu), tmp_path)
    file = tmp_path / "model" / "config.json"
    config = json.loads(file.read_text())
    for name in ("print", "aten.from_file.default", "aten.from_file.out", "aten.save.default"):
        config["graph"]["steps"][0]["operation"] = name
        file.write_text(json.dumps(config))
        with pytest.raises(InputError, match="plain tensor operations"):
            load_bundle(file.parent)


def test_a_module_for_one_band_asks_for_one(data):
    grey = nn.Conv2d(1, 4, 3)
    with pytest.raises(InputError, match="--bands"):
        fewlabel.embed(grey, data / "test", image_size=16)
    assert fewlabel.embed(grey, data / "test", image_size=16, bands=[2]).embeddings.shape == (18, 4)
