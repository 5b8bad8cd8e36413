"""One contract for every method and variant: it learns, saves, loads and resumes."""

import json
import signal
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from trainers import trainer_for
from variants import every_variant

import fewlabel
from fewlabel.methods import METHODS
from fewlabel.runtime.passes import Passes
from fewlabel.train import loop

ACCELERATORS = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@every_variant
@pytest.mark.parametrize(
    "device", ["cpu", *(name for name, found in ACCELERATORS.items() if found)]
)
@pytest.mark.usefixtures("narrow")
def test_it_learns(method, settings, device):
    """Queues and centres move a loss by themselves, so compare with a run whose weights stay."""

    def final_loss(trainer):
        losses = [float(trainer.step(step, (step + 0.5) / steps)["loss"]) for step in range(steps)]
        return np.mean(losses[-5:])

    steps = 30 if method in ("dino", "ibot") else 20  # their many prototypes are slower to learn
    easy = {"optimizer.learning_rate": 3e-3, "augment.jitter": 0, "augment.grey": 0} | settings
    trainer = trainer_for(method, device=device, **easy)
    idle = trainer_for(method, device=device, **easy)
    with torch.no_grad(), patch.object(Passes, "backward"):
        unlearnt = final_loss(idle)
    assert final_loss(trainer) < 0.95 * unlearnt
    before, after = idle.method.learnt_encoder(), trainer.method.learnt_encoder()
    for name, weight in trainer.method.encoder.named_parameters():
        moved = (after.get_parameter(name) - before.get_parameter(name)).abs().max() > 1e-9
        assert moved == weight.requires_grad, name


@every_variant
@pytest.mark.usefixtures("narrow")
def test_it_saves_loads_and_resumes_exactly(
    method, settings, signal_at, data, tmp_path, monkeypatch
):
    def run(name):
        return fewlabel.pretrain(
            data / "train",
            tmp_path / name,
            labels=data / "train" if "oracle" in settings.values() else None,
            steps=5,
            init=None,
            method=method,
            image_size=16,
            set=settings,
            device="cpu",
        )

    monkeypatch.setattr(loop, "LOG_EVERY_STEPS", 2)
    whole = run("whole")
    signal_at(2, signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        run("broken")
    with pytest.raises(fewlabel.InputError, match="unfinished"):
        fewlabel.load(tmp_path / "broken")
    resumed = run("broken")
    assert (whole.resumed_from_step, resumed.resumed_from_step) == (0, 3)
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "broken")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    logs = [(tmp_path / name / "metrics.jsonl").read_text() for name in ("whole", "broken")]
    assert logs[0] == logs[1]
    assert [json.loads(line)["step"] for line in logs[1].splitlines()] == [2, 4, 5]
    assert fewlabel.embed(tmp_path / "broken", data / "test").embeddings.std(axis=0).mean() > 0


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.usefixtures("narrow")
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
        (name, {"msn": 12, "msn-nn": 12, "swav": 8, "dino": 10, "ibot": 12, "mae": 1}.get(name, 2))
        for name in METHODS
    ],
)
def test_the_papers_defaults_take_a_step(method, views):
    trainer = trainer_for(method, "vit-mini/8", extends="none")
    assert trainer.step(0, 0.5)["loss"].isfinite()
    assert sum(view.count for view in trainer.method.views) == views
