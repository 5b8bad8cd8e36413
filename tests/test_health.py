"""Noticing a collapse, a start that was better, and a rare class; and where metrics go."""

import math
import signal

import pytest
import torch
from samples import write_classes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fewlabel
from fewlabel.classify.estimate import recall
from fewlabel.classify.probe import fit_probe
from fewlabel.losses.numerics import prototype_use
from fewlabel.train.health import Health, effective_rank, feature_spread
from fewlabel.train.metrics import read_metrics

pytestmark = pytest.mark.usefixtures("five_folds")
SMALL = ["--init", "none", "--image-size", 16]
NO_ME_MAX = ["--set", "msn.me_max_weight=0", "msn.sinkhorn_iterations=0"]


def test_the_measures_by_hand():
    corners = torch.cat([torch.eye(8)[:3], -torch.eye(8)[:3]])
    assert effective_rank(5 + corners) == pytest.approx(3, abs=1e-4)
    assert effective_rank(torch.ones(6, 8)) == 1
    assert float(feature_spread(7 * corners)) == pytest.approx(1)
    assert feature_spread(torch.ones(6, 8)) == 0
    apart = prototype_use((50 * torch.eye(8)[:4]).log_softmax(dim=1))
    assert [*map(float, apart.values())] == pytest.approx([4, math.log(4)])
    alike = prototype_use(torch.zeros(4, 8).log_softmax(dim=1))
    assert [*map(float, alike.values())] == pytest.approx([8, 0], abs=1e-5)


def test_a_low_start_is_no_collapse_and_a_recovery_clears_one():
    health, seen = Health(), []
    for step, spread in enumerate([0.005, 0.006, 0.3, 0.004, 0.003, 0.2]):
        health.check(10 * step, {"feature_spread": spread})
        seen.append(health.symptom and health.since)
    assert seen == [None, None, None, 30, 30, None]


@pytest.mark.parametrize(
    ("method", "own"), [("msn", "prototypes_used"), ("nnclr", "neighbour_age")]
)
def test_a_healthy_run_logs_its_health_and_warns_of_nothing(method, own, cli, data, tmp_path):
    words = ["pretrain", data / "train", "--out", tmp_path, *SMALL, "--method", method]
    outcome = cli(*words, "--steps", 100)
    assert outcome.status == 0 and "ollapse" not in outcome.err
    last = read_metrics(tmp_path / "metrics.jsonl")[-1]
    assert min(last[name] for name in ("feature_spread", "gradient_norm")) > 0
    assert last["feature_rank"] > 3 and last[own] >= 1


@pytest.mark.usefixtures("narrow")
def test_a_collapse_is_named_early_and_stops_the_run(cli, data, tmp_path):
    outcome = cli("pretrain", data / "train", "--out", tmp_path, *SMALL, "--steps", 600, *NO_ME_MAX)
    warning, error = outcome.err.split("Warning: The run has collapsed")[1].split("Error:")
    assert outcome.status == 1 and "raise msn.me_max_weight" in warning and "stopped" in error
    assert read_metrics(tmp_path / "metrics.jsonl")[-1]["step"] < 400
    assert not (tmp_path / "model.json").exists()


@pytest.mark.usefixtures("narrow")
def test_a_collapsed_run_is_never_a_success(cli, data, tmp_path):
    words = [data / "train", *SMALL, "--steps", 100, *NO_ME_MAX]
    for more in ([], ["--finish-collapsed"], []):
        outcome = cli("pretrain", *words, "--out", tmp_path / "run", *more, "--json")
        assert (outcome.status, outcome.out) == (1, "") and "collapsed" in outcome.err
    assert fewlabel.load(tmp_path / "run").classes is None
    outcome = cli("fit", *words, "--labels", data / "labels.csv", "--out", tmp_path / "fit")
    assert outcome.status == 1 and "collapsed" in outcome.err  # random weights are no fallback


@pytest.mark.usefixtures("narrow")
def test_a_study_marks_a_collapse_and_goes_on(cli, data, tmp_path):
    study = tmp_path / "study.toml"
    study.write_text("[variants.fine]\n[variants.bad.msn]\nme_max_weight=0\nsinkhorn_iterations=0")
    folders = ["--train", data / "train", "--test", data / "test", "--out", tmp_path / "out"]
    options = ["--init", "none", "--steps", 100, "--seeds", 0, "--set", "image_size=16"]
    outcome = cli("ablate", study, *folders, *options, "--json")
    assert [row["collapsed"] for row in outcome.json["variants"]] == [0, 1]


@pytest.mark.usefixtures("narrow")
def test_pretrain_says_when_it_is_no_better_than_its_start(cli, data, tmp_path):
    words = ["pretrain", data / "train", "--labels", data / "train", "--image-size", 16]
    good = cli(*words, "--init", "none", "--steps", 80, "--out", tmp_path / "good")
    idle = ["--set", "optimizer.learning_rate=1e-30", "--steps", 1, "--out", tmp_path / "idle"]
    assert good.status == 0 and "no better" not in good.out
    cli(*words, "--init", "none", "--steps", 0, "--out", tmp_path / "v", "--recipe", "study-vit")
    assert "not clearly better than the start" in cli(*words, "--init", tmp_path / "v", *idle).out


def test_class_weights_bring_back_a_rare_class():
    def sample(counts, seed):
        numbers = torch.arange(3).repeat_interleave(torch.tensor(counts))
        noise = torch.randn(len(numbers), 6, generator=torch.Generator().manual_seed(seed))
        return torch.eye(6)[numbers] + 0.5 * noise, ["abc"[number] for number in numbers]

    labelled, (queries, truth) = sample([1000, 100, 10], 0), sample([300] * 3, 1)
    plain, balanced, chosen = (
        recall(fit_probe(*labelled, weights=weights).predict(queries), truth)["c"]
        for weights in (None, "balanced", {"c": 100})
    )
    assert min(balanced, chosen) > plain + 0.15


@pytest.mark.usefixtures("narrow")
def test_a_long_tailed_set_shows_each_class(cli, tmp_path):
    write_classes(tmp_path / "train", count=100, seed=0)
    write_classes(tmp_path / "test", count=10, seed=1)
    for kind, count in (("checks", 10), ("down", 1)):
        for path in sorted((tmp_path / "train" / kind).iterdir())[count:]:
            path.unlink()
    for path in sorted((tmp_path / "test" / "down").iterdir())[1:]:
        path.unlink()
    words = ["fit", tmp_path / "train", "--labels", tmp_path / "train", "--test", tmp_path / "test"]
    words += [*SMALL, "--steps", 2, "--set", "msn.prior_exponent=0.25", "--json", "--out"]
    outcome = cli(*words, tmp_path / "plain")
    recalls, test = outcome.json["recall"], outcome.json["test"]
    assert sum(recalls.values()) / 3 == pytest.approx(test["balanced_accuracy"])
    assert (
        "each class that is found" in outcome.err and f"down: {recalls['down']:.0%}" in outcome.err
    )
    assert cli(*words, tmp_path / "a", "--class-weights", "down=50", "checks=5").status == 0
    weights = [(tmp_path / run / "model.safetensors").read_bytes() for run in ("plain", "a")]
    assert weights[0] != weights[1]
    for wrong in ("dwon=2", "down=0", "down=x", "even"):
        refused = cli(*words, tmp_path / "b", "--class-weights", wrong)
        assert refused.status == 2 and "--class-weights" in refused.err
    assert "--class-weights was" in cli(*words, tmp_path / "a", "--class-weights", "balanced").err


@pytest.mark.usefixtures("narrow")
def test_the_loggers_follow_a_resumed_run(signal_at, cli, data, tmp_path, monkeypatch):
    import wandb

    def log(self, row):
        sent.append((self.id, row["step"], row["loss"]))
        send(self, row)

    send, sent, out = wandb.Run.log, [], tmp_path / "run"
    signal_at(13, signal.SIGTERM)
    monkeypatch.setattr(wandb.Run, "log", log)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    words = ["pretrain", data / "train", "--out", out, *SMALL, "--steps", 20, "--json"]
    assert cli(*words, "--logger", "tensorboard", "wandb").status == 1
    assert cli(*words, "--logger", "tensorboard", "wandb").json["steps"] == 20
    wandb.teardown()
    rows = read_metrics(out / "metrics.jsonl")
    assert sent == [(sent[0][0], row["step"], row["loss"]) for row in rows]
    assert list(out.glob(f"wandb/offline-run-*/run-{sent[0][0]}.wandb"))
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [(e.step, e.value) for e in events] == [
        (r["step"], pytest.approx(r["loss"])) for r in rows
    ]


def test_a_missing_logger_is_named_at_once(cli, data, tmp_path, monkeypatch):
    monkeypatch.setattr("fewlabel.options.values.find_spec", lambda name: None)
    outcome = cli("pretrain", data / "train", "--out", tmp_path, "--logger", "wandb")
    assert outcome.status == 2 and "pip install wandb" in outcome.err
