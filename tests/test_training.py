import math
from types import SimpleNamespace

import pytest
import torch
from trainers import trainer_for

from fewlabel.errors import TrainingError
from fewlabel.train import loop
from fewlabel.train.checkpoint import Position, load_checkpoint
from fewlabel.train.optimizer import LARS, OptimizerSettings, apply_schedules, build_optimizer
from fewlabel.train.run_log import RunLog
from fewlabel.train.trainer import Trainer


def test_lars_by_hand():
    matrix, bias = torch.tensor([[3.0, 4.0]]), torch.tensor([1.0])
    groups = [{"params": [matrix], "weight_decay": 1.0}, {"params": [bias]}]
    optimizer = LARS([group | {"lr": 2.0} for group in groups], trust=0.1)
    matrix.grad, bias.grad = torch.tensor([[-3.0, 6.0]]), torch.tensor([0.25])
    optimizer.step()  # with decay the update is (0, 10), rescaled to a tenth of the norm of 5
    assert (matrix.tolist(), bias.tolist()) == ([[3, 3]], [0.5])
    matrix.grad, bias.grad = -matrix.clone(), torch.zeros(1)
    optimizer.step()  # momentum alone
    torch.testing.assert_close(matrix, torch.tensor([[3, 3 - 2 * 0.9 * 0.5]]))
    torch.testing.assert_close(bias, torch.tensor([0.5 - 2 * 0.9 * 0.25]))


def test_msn_schedules_and_groups():
    settings = OptimizerSettings(
        start_learning_rate=2e-4,
        final_learning_rate=1e-6,
        warmup_fraction=15 / 800,
        weight_decay=0.04,
        final_weight_decay=0.4,
        schedule_length=1.25,
        encoder_rate_factor=0.5,
        reference_batch_size=16,
    )
    method = trainer_for("msn").method
    optimizer = build_optimizer(method, settings, batch_size=32)
    rates = [apply_schedules(optimizer, settings, epoch / 1000) for epoch in (0, 15, 1000, 500)]
    halfway = 1e-6 + (1e-3 - 1e-6) * (1 + math.cos(math.pi * 485 / 985)) / 2
    assert rates == pytest.approx([2e-4, 1e-3, 1e-6, halfway])
    group = {w: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for w in g["params"]}
    assert group[method.head[0].weight] == pytest.approx((2 * halfway, 0.22))
    assert group[method.encoder.blocks[0][0].weight] == pytest.approx((halfway, 0.22))
    assert group[method.prototypes][1] == group[method.head[1].weight][1] == 0


@pytest.mark.parametrize("slowdown", [0.5, 1, 3])
def test_a_budget_holds_and_schedules_complete_when_speed_changes(slowdown, monkeypatch):
    clock, progresses = [0.0], []

    def step(self, number, progress):
        clock[0] += 0.1 * (slowdown if number > 100 else 1)
        progresses.append(progress)
        return {"loss": torch.tensor(1.0)}

    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(Trainer, "step", step)
    position = Position(steps=400)
    loop.train(trainer_for("msn"), position, deadline=40.0, max_steps=10_000)
    assert clock[0] == pytest.approx(40, rel=0.06)
    assert progresses == sorted(progresses) and progresses[-1] > 0.98
    assert position.steps == 400 or slowdown != 1


@pytest.mark.parametrize(
    ("before_the_step", "message"),
    [(True, "loss is not finite"), (False, "weights are not finite")],
)
@pytest.mark.usefixtures("narrow")
def test_a_non_finite_step_is_named_and_spares_the_checkpoint(
    before_the_step, message, tmp_path, monkeypatch
):
    def poisoned(self, number, progress):
        self.method.prototypes.data *= math.nan if number == 12 and before_the_step else 1
        metrics = step(self, number, progress)
        self.method.prototypes.data *= math.nan if number == 12 else 1
        return metrics

    trainer, step = trainer_for("msn"), Trainer.step
    monkeypatch.setattr(Trainer, "step", poisoned)
    with pytest.raises(TrainingError, match=f"{message} at step 13"):
        loop.train(trainer, Position(steps=30), RunLog(tmp_path, [], save_every=1e-9))
    assert load_checkpoint(tmp_path / "checkpoint.safetensors", trainer).step == 12
    assert trainer.method.prototypes.isfinite().all()
