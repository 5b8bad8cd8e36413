"""One contract for every method on every kind of encoder, then what is particular to each."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from samples import CLASSES, stripes

import fewlabel
from fewlabel.data.cache import DecodedImages
from fewlabel.hardware import select_hardware
from fewlabel.methods import METHODS
from fewlabel.methods.nnclr import SupportSet
from fewlabel.recipes.build import build_trainer, random_start
from fewlabel.recipes.recipe import complete_recipe
from fewlabel.train import loop
from fewlabel.train.trainer import Trainer

every_method = pytest.mark.parametrize("method", METHODS)
every_encoder = pytest.mark.parametrize("architecture", ["convnet", "vit-mini/8"])
ACCELERATORS = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
every_device = pytest.mark.parametrize(
    "device",
    ["cpu"]
    + [
        pytest.param(name, marks=pytest.mark.skipif(not found, reason=f"no {name} device"))
        for name, found in ACCELERATORS.items()
    ],
)


def trainer_for(method, architecture="convnet", device="cpu", **settings):
    random = np.random.default_rng(0)
    pixels = np.stack([stripes(kind, random) for kind in CLASSES * 32])
    recipe = complete_recipe(settings, method=method, from_scratch=True)
    return build_trainer(
        recipe,
        random_start(architecture, image_size=16, seed=0),
        DecodedImages(pixels, np.full((96, 2), 24)),
        batch_size=32,
        hardware=select_hardware(device),
        seed=0,
    )


@every_method
@every_encoder
@every_device
def test_it_learns(method, architecture, device):
    easy = {"optimizer.learning_rate": 5e-4, "augment.jitter": 0, "augment.grey": 0}
    trainer = trainer_for(method, architecture, device, **easy)
    before = [weight.clone() for weight in trainer.method.learnt_encoder().parameters()]
    losses = [float(trainer.step(step, (step + 0.5) / 60)["loss"]) for step in range(60)]
    assert np.mean(losses[-5:]) < 0.85 * np.mean(losses[:5])
    after = trainer.method.learnt_encoder().parameters()
    assert not any(torch.equal(old, new) for old, new in zip(before, after, strict=True))


@every_method
@every_encoder
def test_the_papers_defaults_take_a_step(method, architecture):
    trainer = trainer_for(method, architecture, extends="none")
    assert trainer.step(0, 0.5)["loss"].isfinite()
    assert sum(view.count for view in trainer.method.views) == {"msn": 12, "nnclr": 2}[method]


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("msn", {"architecture": "vit-mini/8", "frozen_fraction": 0.5, "msn.focal_views": 2}),
        ("msn", {}),
        ("nnclr", {"architecture": "vit-mini/8"}),
        ("nnclr", {"optimizer.name": "lars", "optimizer.learning_rate": 0.3}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(method, settings, data, tmp_path, monkeypatch):
    def run(name):
        return fewlabel.pretrain(
            data / "train",
            tmp_path / name,
            steps=25,
            init=None,
            method=method,
            image_size=16,
            set=settings,
            device="cpu",
        )

    def interrupted(self, number, progress):
        if number == 14:
            raise KeyboardInterrupt
        return step(self, number, progress)

    step, whole = Trainer.step, run("whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "CHECKPOINT_EVERY_SECONDS", 0)
        patch.setattr(Trainer, "step", interrupted)
        run("broken")
    with pytest.raises(fewlabel.InputError, match="unfinished"):
        fewlabel.load(tmp_path / "broken")
    resumed = run("broken")
    assert (whole.resumed_from_step, resumed.resumed_from_step) == (0, 10)
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "broken")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    logs = [(tmp_path / name / "metrics.jsonl").read_text() for name in ("whole", "broken")]
    assert logs[0] == logs[1]
    assert [json.loads(line)["step"] for line in logs[1].splitlines()] == [10, 20, 25]


def test_msn_target_is_the_moving_average():
    momenta = {"msn.target_momentum": 0.8, "msn.final_target_momentum": 1.0}
    trainer = trainer_for("msn", "vit-mini/8", frozen_fraction=0.5, **momenta)
    msn = trainer.method
    before = {name: weight.clone() for name, weight in msn.named_parameters()}
    trainer.step(0, 0.5)
    for name in ("encoder.blocks.3.mlp.fc1.weight", "head.0.weight"):
        expected = 0.9 * before[name] + 0.1 * msn.get_parameter(name)
        torch.testing.assert_close(msn.get_parameter(f"target_{name}"), expected, atol=1e-7, rtol=0)
    assert torch.equal(msn.target_encoder.pos_embed, before["encoder.pos_embed"])
    assert not torch.equal(msn.prototypes, before["prototypes"])


def test_msn_masks_the_anchor_and_never_the_target():
    trainer = trainer_for("msn", "vit-mini/4", **{"msn.mask_ratio": 0.7, "msn.focal_views": 3})
    seen = []
    for encoder in (trainer.method.target_encoder, trainer.method.encoder):
        encoder.blocks[0].register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[:2]))
    trainer.step(0, 0.5)
    assert seen == [(32, 1 + 16), (32, 1 + 4), (3 * 32, 1 + 4)]


def test_the_support_set_is_first_in_first_out():
    support, vectors = SupportSet(5, 8), torch.eye(8)
    for batch in (3 * vectors[:6]).split(3):
        support.push(batch)
    assert torch.equal(support.entries, vectors[[5, 1, 2, 3, 4]])
    assert torch.equal(support.neighbours(vectors[3:4] + 0.1), vectors[3:4])


def test_nnclr_searches_first_and_then_adds_only_the_first_view():
    trainer = trainer_for("nnclr", **{"nnclr.queue_size": 80})
    nnclr, projections = trainer.method, []
    before = nnclr.support.entries.clone()
    nnclr.projector.register_forward_hook(lambda *call: projections.append(call[2].detach()))
    assert trainer.step(0, 0.5)["neighbour_similarity"] < 0.5  # it would be 1 with itself
    expected = torch.cat([torch.nn.functional.normalize(projections[0].float()), before[32:]])
    torch.testing.assert_close(nnclr.support.entries, expected)
