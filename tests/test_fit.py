import copy
import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from samples import CLASSES

import fewlabel
from fewlabel.methods.msn_nn import FromIndex
from fewlabel.train.trainer import Trainer

pytestmark = pytest.mark.usefixtures("five_folds")


@pytest.fixture
def fit(data, dinov2, tmp_path, narrow, no_spare_time):
    """The path that users get by default, from a tiny start and with fewer images."""

    def run(name="run", **options):
        usual = {"images": data / "train", "labels": data / "labels.csv", "init": dinov2}
        return fewlabel.fit(out=tmp_path / name, **(usual | options))

    return run


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Features that an earlier test stored would take no time."""
    monkeypatch.setenv("FEWLABEL_CACHE", str(tmp_path / "cache"))


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.usefixtures("narrow")
def test_the_main_job_and_prediction_in_a_fresh_process(cli, data, tmp_path):
    run = tmp_path / "run"
    words = ["fit", data / "train", "--labels", data / "labels.csv", "--test", data / "test"]
    outcome = cli(*words, "--out", run, "--init", "none", "--steps", 200, "--json")
    result = outcome.json
    assert (result["classes"], result["images"], result["labelled"]) == (list(CLASSES), 48, 12)
    assert result["estimate"]["low"] < result["estimate"]["accuracy"] <= result["estimate"]["high"]
    assert result["test"]["count"] == 18 and result["test"]["accuracy"] > 0.8
    for phrase in ("across (4)", "95% interval", "Starting encoder", "batch 16", f"Model: {run}"):
        assert phrase in outcome.err

    assert (run / "model.safetensors").stat().st_mode == (run / "model.json").stat().st_mode

    moved, out = run.rename(tmp_path / "moved"), tmp_path / "out.csv"
    command = [sys.executable, "-m", "fewlabel", "predict", moved, data / "test", "--out", out]
    subprocess.run(command, check=True, env=os.environ | {"HF_HOME": str(tmp_path / "empty")})
    assert list(rows(out)[0]) == ["path", "label", "confidence", "unfamiliar", "anomaly_score"]
    assert rows(out) == rows(moved / "test_predictions.csv")
    right = [row["path"].startswith(row["label"]) for row in rows(out)]
    assert np.mean(right) == result["test"]["accuracy"]


def test_features_do_not_depend_on_the_other_images(dinov2, data):
    model = fewlabel.load(dinov2)
    together, apart = model.embed(data / "test"), model.embed(data / "test" / "down")
    np.testing.assert_allclose(together.embeddings[-6:], apart.embeddings, atol=1e-5)


def test_a_finished_run_answers_again_and_refuses_changes(fit, data, tmp_path):
    result = fit()
    assert result.learnt and result.report
    written = (tmp_path / "run" / "model.safetensors").stat().st_mtime_ns
    assert fit() == result
    assert (tmp_path / "run" / "model.safetensors").stat().st_mtime_ns == written
    fit("counted", steps=3)
    with pytest.raises(fewlabel.InputError, match="--steps was 3 and is now 4"):
        fit("counted", steps=4)
    with pytest.raises(fewlabel.InputError, match=r"msn\.prototypes was not set and is now 9"):
        fit(set={"msn.prototypes": 9})
    with pytest.raises(fewlabel.InputError, match="other data: the images"):
        fit(images=data / "test", labels=data / "test")


def test_a_run_is_recognised_however_its_paths_are_spelt(fit, data, dinov2, monkeypatch):
    result = fit(labels=data / "test")
    monkeypatch.chdir(data)
    assert fit(images="train", labels="test", init=os.path.relpath(dinov2)) == result


@pytest.mark.parametrize(("steps", "taken"), [(None, 0), (3, 3)])
def test_a_run_stopped_while_scoring_does_not_train_again(steps, taken, fit, data, monkeypatch):
    def stop(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fewlabel.pipeline.fit.score_on_test", stop)
        fit(test=data / "test", steps=steps)
    monkeypatch.setattr(Trainer, "step", None)
    assert fit(test=data / "test", steps=steps).steps == taken


def test_an_adapted_encoder_that_tells_nothing_does_no_harm(fit, data, tmp_path, monkeypatch):
    def ruined(self):
        encoder = copy.deepcopy(self.encoder)
        encoder.blocks[0][0].weight.data.zero_()
        return encoder

    fewlabel.pretrain(data / "train", tmp_path / "start", steps=80, init=None)
    monkeypatch.setattr(FromIndex, "learnt_encoder", ruined)
    monkeypatch.setattr("fewlabel.index.planner._MOST_VIEWS", 48)  # as many as after --steps
    options = {"init": tmp_path / "start", "image_size": 16, "test": data / "test"}
    result, frozen = fit(steps=2, **options), fit("frozen", steps=0, **options)
    assert result.test.accuracy >= max(frozen.test.accuracy, result.start.test.accuracy) > 0.5
    assert result.votes == pytest.approx(frozen.votes, abs=0.05)
    assert fewlabel.load(tmp_path / "run" / "learnt").classes is None


def test_new_labels_replace_a_runs_model_and_the_old_one_is_kept(fit, data, tmp_path, monkeypatch):
    before = fit(steps=2)
    expected = fewlabel.predict(tmp_path / "run", data / "test")
    fewlabel.cache(clear=True)  # the run holds all that it needs to come to the same index
    monkeypatch.setattr(Trainer, "step", None)
    (tmp_path / "run" / "previous").mkdir()
    (notes := tmp_path / "run" / "previous" / "notes.txt").write_text("mine")
    after = fit(steps=2, labels=data / "train")
    assert notes.read_text() == "mine"
    assert (before.labelled, after.labelled, after.steps) == (12, 48, 2)
    assert Path(after.report).read_text() != (tmp_path / "run/previous/report.html").read_text()
    assert fewlabel.predict(tmp_path / "run" / "previous", data / "test") == expected
    assert fit(steps=2, labels=data / "train") == after
    assert fewlabel.predict(tmp_path / "run" / "previous", data / "test") == expected


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_handful_of_images_will_do(count, fit, data):
    paths = [data / "train" / CLASSES[n % 2] / f"{CLASSES[n % 2]}0{n}.png" for n in range(count)]
    result = fit(images=paths, labels=[*CLASSES[:2], None, None][:count])
    assert fewlabel.predict(result.model, paths[:2]).labels == list(CLASSES[:2])


@pytest.mark.parametrize("options", [{}, {"init": None, "steps": 3}])
def test_test_labels_change_no_weight(options, fit, data, tmp_path):
    shuffled = tmp_path / "shuffled"
    for old, new in zip(CLASSES, np.roll(CLASSES, 1), strict=True):
        shutil.copytree(data / "test" / old, shuffled / new)
    honest = fit("a", test=data / "test", **options)
    fewlabel.cache(clear=True)
    wrong = fit("b", test=shuffled, **options)
    assert honest.test.accuracy > wrong.test.accuracy
    weights = [load_file(tmp_path / name / "model.safetensors") for name in "ab"]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_test_images_are_kept_out_of_training(fit, data):
    inside = fit("inside", images=data, labels=data / "train", test=data / "test")
    assert (inside.images, inside.test.count) == (48, 18)
    same = fit("same", test=data / "train")
    assert same.test.count == 48 - 12
    assert "not scored" in same.notes[0] and "are the test images" in same.notes[1]


def test_one_label_a_class(cli, data, dinov2, tmp_path):
    labels = tmp_path / "labels.csv"
    labels.write_text("path,label\nacross/across00.png,a\ndown/down00.png,d")
    words = ["fit", data / "train", "--labels", labels, "--init", dinov2, "--steps", 2, "--json"]
    outcome = cli(*words, "--out", tmp_path / "run")
    assert outcome.json["estimate"] is None and outcome.json["test"] is None
    assert "no estimate is possible" in outcome.err


@pytest.mark.parametrize("steps", [0, 2])
def test_unreadable_images_are_skipped_named_and_counted(steps, cli, data, dinov2, tmp_path):
    images, labels = shutil.copytree(data / "train", tmp_path / "images"), data / "labels.csv"
    (images / "down" / "down00.png").write_text("labelled, and not an image")
    (images / "empty.jpg").touch()
    (images / "gone.png").symlink_to(tmp_path / "nowhere")
    words = ["fit", images, "--labels", labels, "--init", dinov2, "--steps", steps, "--json"]
    outcome = cli(*words, "--out", tmp_path / "run")
    skipped = [entry["path"] for entry in outcome.json["skipped"]]
    assert skipped == ["down/down00.png", "empty.jpg", "gone.png"]
    assert (outcome.json["images"], outcome.json["labelled"]) == (47, 11)
    assert "Skipped 3 unreadable images" in outcome.err and "empty.jpg" in outcome.err


def test_a_budget_becomes_a_saved_plan(fit, tmp_path, capsys):
    result = fit(budget="1h", method="nnclr", set={"max_epochs": 2})
    plan = json.loads((tmp_path / "run" / "run.json").read_text())["plan"]
    assert result.steps == plan["steps"] == 2 * 48 // plan["batch_size"]
    assert "queue of 16" in capsys.readouterr().err


@pytest.mark.usefixtures("empty_cache")
def test_short_time_samples_labels_and_test_images_and_says_so(fit, data, monkeypatch):
    monkeypatch.setattr("fewlabel.pipeline.fit._LEAST_LABELS", 2)
    monkeypatch.setattr("fewlabel.pipeline.scoring.FEWEST_IMAGES", 4)
    monkeypatch.setattr("fewlabel.features.pacing.chunk_size", lambda *_: 2)
    images, labels = data / "test" / "down", data / "train"
    result = fit(images=images, labels=labels, test=data / "test", steps=0, budget=1e-6)
    assert result.counts == dict.fromkeys(CLASSES, 2) and result.test.count == 4
    assert "6 of the 48 labels" in " ".join(result.notes)
    assert "4 of the 18 test" in " ".join(result.notes)


def test_pretraining_can_be_measured_and_then_given_labels(fit, data, dinov2, tmp_path):
    result = fewlabel.pretrain(
        data / "train",
        tmp_path / "encoder",
        labels=data / "labels.csv",
        test=data / "test",
        epochs=2,
        init=dinov2,
    )
    assert (result.steps, result.images_seen, result.start.test.count) == (6, 96, 18)
    fitted = fit(init=tmp_path / "encoder", steps=0, test=data / "test")
    assert (fitted.unlabelled_used, len(fitted.votes), fitted.steps) == (36, 3, 0)


def test_the_demo_learns(cli, tmp_path):
    result = cli("demo", "--out", tmp_path / "demo", "--steps", 150, "--json").json
    assert (len(result["classes"]), result["labelled"], result["test"]["count"]) == (10, 50, 450)
    assert result["learnt"]["test"]["accuracy"] > result["start"]["test"]["accuracy"] + 0.02


def test_the_demo_spares_a_users_own_digits(cli, tmp_path):
    labels = tmp_path / "mine" / "digits" / "labels.csv"
    labels.parent.mkdir(parents=True)
    labels.write_text("path,label\nseven.png,7\n")
    assert cli("demo", "--out", tmp_path / "mine", "--steps", 0).status == 2
    assert labels.read_text() == "path,label\nseven.png,7\n"


@pytest.mark.usefixtures("empty_cache")
def test_a_small_test_set_is_scored_whole_after_training_ends_late(fit, data, monkeypatch):
    monkeypatch.setattr("fewlabel.runtime.budget.Budget.at", lambda self, share: self.began)
    monkeypatch.setattr("fewlabel.features.pacing.chunk_size", lambda *_: 4)
    assert fit(budget="1h", test=data / "test").test.count == 18
