"""One contract for every method and variant: it learns, saves, loads and resumes."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from trainers import trainer_for

import fewlabel
from fewlabel.methods import METHODS
from fewlabel.train import loop
from fewlabel.train.trainer import Trainer

VIT = {"architecture": "vit-mini/8"}
ON_TOKENS = ("mae", "ibot")
VARIANTS = [
    *((method, VIT) for method in METHODS),
    *((method, {}) for method in METHODS if method not in ON_TOKENS),
    ("msn", VIT | {"msn.mask_ratio": 0}),
    ("msn", VIT | {"msn.focal_views": 2, "frozen_fraction": 0.5}),
    ("msn", {"msn.focal_views": 2, "msn.random_views": 0}),
    ("msn", VIT | {"msn.focal_views": 2, "msn.focal_mode": "block"}),
    ("msn", {"msn.views_share": "geometry"}),
    ("msn", {"msn.views_share": "everything"}),
    ("msn", {"msn.sinkhorn_iterations": 0}),
    ("msn", {"msn.target_temperature": 0.1}),
    ("msn", {"msn.me_max_weight": 0}),
    ("msn", {"msn.prior_exponent": 0.25}),
    ("nnclr", {"nnclr.positive": "view"}),
    ("nnclr", {"nnclr.positive": "view", "nnclr.target_momentum": 0.9}),
    ("nnclr", {"nnclr.positive": "oracle"}),
    ("nnclr", {"nnclr.target_momentum": 0.9}),
    ("nnclr", {"nnclr.top_k": 3}),
    ("nnclr", {"nnclr.soft_temperature": 0.1}),
    ("nnclr", {"nnclr.support": "random", "nnclr.queue_size": 64}),
    ("nnclr", {"nnclr.support": "fresh"}),
    ("nnclr", {"nnclr.predictor_width": 0}),
    ("nnclr", {"nnclr.small_views": 2}),
    ("nnclr", {"augment.crops_only": True}),
    ("nnclr", {"optimizer.name": "lars", "optimizer.learning_rate": 1.0}),
    ("swav", {"swav.small_views": 2}),
    ("dino", {"dino.small_views": 2}),
]
every_variant = pytest.mark.parametrize(
    ("method", "settings"),
    VARIANTS,
    ids=[" ".join([name, *(f"{k}={v}" for k, v in keys.items())]) for name, keys in VARIANTS],
)
ACCELERATORS = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@every_variant
@pytest.mark.parametrize(
    "device", ["cpu", *(name for name, found in ACCELERATORS.items() if found)]
)
def test_it_learns(method, settings, device):
    """Queues and centres move a loss by themselves, so compare with a run whose weights stay."""

    def final_loss(trainer, steps):
        losses = [float(trainer.step(step, (step + 0.5) / steps)["loss"]) for step in range(steps)]
        return np.mean(losses[-5:])

    easy = {"optimizer.learning_rate": 5e-4, "augment.jitter": 0, "augment.grey": 0} | settings
    trainer = trainer_for(method, device=device, **easy)
    idle = trainer_for(method, device=device, **easy | {"optimizer.learning_rate": 1e-30})
    assert final_loss(trainer, 50) < 0.95 * final_loss(idle, 20)
    before, after = idle.method.learnt_encoder(), trainer.method.learnt_encoder()
    for name, weight in trainer.method.encoder.named_parameters():
        moved = (after.get_parameter(name) - before.get_parameter(name)).abs().max() > 1e-9
        assert moved == weight.requires_grad, name


@every_variant
def test_it_saves_loads_and_resumes_exactly(method, settings, data, tmp_path, monkeypatch):
    def run(name):
        return fewlabel.pretrain(
            data / "train",
            tmp_path / name,
            labels=data / "train" if "oracle" in settings.values() else None,
            steps=7,
            init=None,
            method=method,
            image_size=16,
            set=settings,
            device="cpu",
        )

    def interrupted(self, number, progress):
        if number == 5:
            raise KeyboardInterrupt
        return step(self, number, progress)

    monkeypatch.setattr(loop, "LOG_EVERY_STEPS", 4)
    step, whole = Trainer.step, run("whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "CHECKPOINT_EVERY_SECONDS", 0)
        patch.setattr(Trainer, "step", interrupted)
        run("broken")
    with pytest.raises(fewlabel.InputError, match="unfinished"):
        fewlabel.load(tmp_path / "broken")
    resumed = run("broken")
    assert (whole.resumed_from_step, resumed.resumed_from_step) == (0, 4)
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "broken")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    logs = [(tmp_path / name / "metrics.jsonl").read_text() for name in ("whole", "broken")]
    assert logs[0] == logs[1]
    assert [json.loads(line)["step"] for line in logs[1].splitlines()] == [4, 7]
    assert fewlabel.embed(tmp_path / "broken", data / "test").embeddings.std(axis=0).mean() > 0


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_it_continues_from_public_weights(method, precision, data, dinov2, tmp_path):
    result = fewlabel.pretrain(
        data / "train", tmp_path, steps=2, init=dinov2, method=method, precision=precision
    )
    assert np.isfinite(result.loss)
    before, after = (fewlabel.embed(m, data / "test", image_size=16) for m in (dinov2, tmp_path))
    assert 0 < np.abs(before.embeddings - after.embeddings).max() < 0.5


@pytest.mark.parametrize(
    ("method", "views"),
    [
        (name, {"msn": 12, "swav": 8, "dino": 10, "ibot": 12, "mae": 1}.get(name, 2))
        for name in METHODS
    ],
)
def test_the_papers_defaults_take_a_step(method, views):
    trainer = trainer_for(method, "vit-mini/8", extends="none")
    assert trainer.step(0, 0.5)["loss"].isfinite()
    assert sum(view.count for view in trainer.method.views) == views
