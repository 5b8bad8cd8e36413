"""What users stored with a release must open in every later one."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fewlabel
from fewlabel.labelling.keys import ClassKeys
from fewlabel.storage.record import read_record

OPTIONS = {"init": "start.safetensors", "steps": 12, "recipe": "recipe.toml", "device": "cpu"}


@pytest.fixture(autouse=True)
def version_1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "formats" / "v1", tmp_path / "v1"))


def test_a_saved_model_predicts_as_it_did():
    expected = list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))
    predictions = fewlabel.predict("finished", "images", precision="float32")
    assert predictions.labels == [row["label"] for row in expected]
    confidences = [float(row["confidence"]) for row in expected]
    assert predictions.confidences == pytest.approx(confidences, abs=1e-3)


def test_a_finished_run_gives_its_result():
    saved = json.loads(Path("finished/run.json").read_text())["result"]
    result = fewlabel.fit("images", "labels.csv", "finished", **OPTIONS)
    assert (result.counts, vars(result.estimate)) == (saved["counts"], saved["estimate"])


def test_a_checkpoint_resumes():
    saved = json.loads(Path("finished/run.json").read_text())["training"]
    fewlabel.fit("images", "labels.csv", "unfinished", precision="float32", **OPTIONS)
    training = json.loads(Path("unfinished/run.json").read_text())["training"]
    assert (training["resumed_from_step"], training["steps"]) == (10, 12)
    assert training["loss"] == pytest.approx(saved["loss"], rel=1e-3)


def test_a_newer_or_damaged_model_is_refused():
    description = Path("finished/model.json")
    description.write_text(json.dumps(json.loads(description.read_text()) | {"format_version": 99}))
    with pytest.raises(fewlabel.InputError, match="newer fewlabel"):
        fewlabel.load("finished")
    description.write_text("{")
    with pytest.raises(fewlabel.InputError, match="damaged"):
        fewlabel.load("finished")


def test_version_2_keeps_its_bands(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "formats" / "v2", tmp_path / "v2"))
    expected = list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))
    predictions = fewlabel.predict("finished", "images", precision="float32")
    assert predictions.labels == [row["label"] for row in expected]
    confidences = [float(row["confidence"]) for row in expected]
    assert predictions.confidences == pytest.approx(confidences, abs=0.02)
    assert fewlabel.predict("finished", np.full((8, 8, 5), 9999, np.uint16)).unfamiliar == [True]
    assert fewlabel.report("finished", images="images").bytes


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Runs that were stopped in each stage. losses.json has the losses that they ended with."""
    sample = Path(__file__).parent / "formats" / "v2-runs"
    shutil.copytree(sample.with_name("v4-runs"), tmp_path / "v4-runs")
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "v2-runs"))
    return {"init": "start.safetensors", "device": "cpu", "precision": "float32"}


@pytest.mark.parametrize("run", ["tuning", "pretraining", "../v4-runs/tuning"])
def test_a_training_that_was_stopped_ends_as_it_would_have(run, runs):
    small = {"set": {"msn.head": [8, 4], "msn.prototypes": 4}}
    if run == "pretraining":
        fewlabel.pretrain("images.npy", run, epochs=1, **small, **runs)
    else:
        assert fewlabel.fit("images.npy", "labels.csv", run, steps=6, **small, **runs).report
    training = json.loads(Path(run, "run.json").read_text())["training"]
    assert (training["resumed_from_step"], training["steps"]) == (3, 6)
    losses = json.loads(Path(run, "..", "losses.json").read_text())
    assert training["loss"] == pytest.approx(losses[Path(run).name], rel=1e-3)


@pytest.mark.parametrize("run", ["last-block", "reading", "../v4-runs/heads"])
def test_an_unfinished_run_on_frozen_features_ends_as_an_index(run, runs, no_spare_time):
    result = fewlabel.fit("images.npy", "labels.csv", run, report=False, **runs)
    assert result.unlabelled_used == 99 and not Path(run, "checkpoint.safetensors").exists()


def test_a_finished_run_of_format_4_answers_reports_and_takes_new_labels(runs, no_spare_time):
    run = Path("../v4-runs/finished")
    saved = json.loads((run / "run.json").read_text())["result"]
    result = fewlabel.fit("images.npy", "labels.csv", run, **runs)
    assert (result.votes, vars(result.estimate)) == (saved["votes"], saved["estimate"])
    assert Path(result.report).exists()
    assert sum(count for *_, count in read_record(run).evidence.held_out) == pytest.approx(9, abs=1)

    Path("fewer.csv").write_text("\n".join(Path("labels.csv").read_text().splitlines()[:-1]))
    refitted = fewlabel.fit("images.npy", "fewer.csv", run, **runs)
    assert (refitted.labelled, refitted.steps) == (8, 0)  # nothing is left of the earlier heads
    expected = list(csv.DictReader(run.with_suffix(".csv").read_text().splitlines()))
    found = fewlabel.predict(run / "previous", "images.npy", precision="float32")
    confidences = dict(zip(found.paths, found.confidences, strict=True))
    assert confidences == pytest.approx(
        {r["path"]: float(r["confidence"]) for r in expected}, abs=5e-3
    )


def test_the_pages_keys_are_remembered(runs, monkeypatch):
    monkeypatch.setattr(ClassKeys, "_file", Path("../v4-runs/page.keys"))
    assert ClassKeys(Path("labels.csv")).of(["b"]) == {"b": "2"}


def test_version_3_keeps_the_whole_image_and_a_classifier_of_embeddings(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "formats" / "v3", tmp_path / "v3"))
    for run, given in (("whole", "images"), ("embeddings", "embeddings.npz")):
        expected = list(csv.DictReader(Path(f"{run}.csv").read_text().splitlines()))
        predictions = fewlabel.predict(run, given, precision="float32")
        assert predictions.labels == [row["label"] for row in expected]
        confidences = [float(row["confidence"]) for row in expected]
        assert predictions.confidences == pytest.approx(confidences, abs=1e-3)
    Path("sorted").mkdir()
    Path("sorted.json").rename("sorted/.fewlabel-sorted")
    Path("sorted/a").mkdir()
    Path("sorted/a/listed.png").symlink_to("/images/listed.png")
    fewlabel.predict("whole", "images", sort_into="sorted", overwrite=True)
    assert not Path("sorted/a/listed.png").is_symlink()


@pytest.mark.parametrize("run", ["joined", "multi-label"])
def test_version_4_keeps_a_joined_model_and_one_of_several_labels(run):
    samples = Path(__file__).parent / "formats"
    expected = list(csv.DictReader((samples / "v4" / f"{run}.csv").read_text().splitlines()))
    found = fewlabel.predict(
        samples / "v4" / run, samples / "v2-runs/images.npy", precision="float32"
    )
    expected.sort(key=lambda row: found.paths.index(row["path"]))
    assert found.confidences == pytest.approx([float(r["confidence"]) for r in expected], abs=5e-3)
    assert sum(a != row["label"] for a, row in zip(found.labels, expected, strict=True)) <= 1


@pytest.mark.parametrize("run", ["patterns", "one-class"])
def test_version_5_keeps_a_model_with_every_space_and_one_of_one_class(run, tmp_path):
    samples = Path(__file__).parent / "formats" / "v5"
    expected = list(csv.DictReader((samples / f"{run}.csv").read_text().splitlines()))
    found = fewlabel.predict(samples / run, samples / "images", precision="float32")
    for column, values in (
        ("confidence", found.confidences),
        ("anomaly_score", found.anomaly_scores),
    ):
        assert values == pytest.approx([float(row[column]) for row in expected], abs=5e-3)
    assert fewlabel.report(samples / run, tmp_path / "report.html").bytes
