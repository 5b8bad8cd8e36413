"""The loop that a user goes round: suggest, label, fit, audit, predict."""

import csv
import shutil

import numpy as np
import pytest
from narrow import narrow_networks
from PIL import Image
from samples import CLASSES, write_classes

import fewlabel
from fewlabel.data.scan import scan
from fewlabel.features.store import FeatureStore
from fewlabel.index.augmentation import choose_preset
from fewlabel.models.bundle import Bundle
from fewlabel.models.encoder import PixelMaskedEncoder
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.runtime.hardware import select_hardware

pytestmark = pytest.mark.xdist_group("labelling")  # so that `finished` is trained once


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def fill_in(path):
    path.write_text(
        "path,label\n" + "".join(f"{r['path']},{r['path'].split('/')[0]}\n" for r in rows(path))
    )
    return path


@pytest.fixture(scope="module")
def finished(tmp_path_factory, data):
    root = tmp_path_factory.mktemp("finished")
    write_classes(root / "images", count=70, seed=3)
    with narrow_networks():
        result = fewlabel.fit(
            root / "images", data / "labels.csv", root / "run", steps=40, init=None
        )
    return root / "images", root / "run", result


@pytest.mark.usefixtures("five_folds")
def test_from_no_labels_to_a_classifier(cli, data, dinov2, tmp_path):
    table = tmp_path / "first.csv"
    assert cli("suggest", dinov2, data / "train", "-n", 12, "--out", table).status == 0
    assert [list(row.items())[1:] for row in rows(table)] == [
        [("label", ""), ("chosen", "suggested")]
    ] * 12
    result = fewlabel.fit(data / "train", fill_in(table), tmp_path / "run", steps=0, init=dinov2)
    assert (result.labelled, result.unlabelled_used) == (12, 36)
    more = fewlabel.suggest(tmp_path / "run", data / "train", labels=table, n=99)
    assert len(more.paths) == 36 and not {row["path"] for row in rows(table)} & set(more.paths)
    again = cli("suggest", dinov2, data / "train", "--labels", table, "--out", table, "--overwrite")
    assert again.status == 2 and rows(table)[0]["label"]


def test_more_labels_need_no_more_embedding(finished, data, tmp_path, monkeypatch):
    images, run, first = finished
    monkeypatch.setattr("fewlabel.features.store.extract", None)
    same = fewlabel.fit(images, data / "labels.csv", tmp_path / "same", init=run, steps=0)
    assert same.unlabelled_used == first.unlabelled_used == 198
    again, before = (fewlabel.predict(each, data / "test") for each in (tmp_path / "same", run))
    assert (again.labels, again.unfamiliar) == (before.labels, before.unfamiliar)
    fewlabel.suggest(run, images, tmp_path / "more.csv", labels=data / "labels.csv", n=6)
    assert (
        fewlabel.fit(
            images, fill_in(tmp_path / "more.csv"), tmp_path / "new", init=run, steps=0
        ).labelled
        == 6
    )


@pytest.mark.usefixtures("five_folds")
def test_a_moved_collection_still_teaches_the_classifier(finished, data, tmp_path):
    images, run, _ = finished
    moved = shutil.copytree(images, tmp_path / "moved")
    result = fewlabel.fit(moved, data / "labels.csv", tmp_path / "run", init=run, steps=0)
    assert result.unlabelled_used == 198


def test_a_class_in_one_group_is_said_to_be_left_out(data, dinov2, tmp_path):
    lines = [f"{k}/{k}0{n}.png,{k},{k}{n * (k != 'down')}" for k in CLASSES for n in range(3)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,group", *lines]))
    result = fewlabel.fit(
        data / "train", tmp_path / "labels.csv", tmp_path / "run", init=dinov2, steps=0
    )
    assert "leaves out 'down'" in result.notes[0] and "second group" in result.notes[0]


@pytest.mark.usefixtures("five_folds")
def test_a_file_that_changed_is_embedded_again(data, dinov2, tmp_path):
    images = shutil.copytree(data / "train", tmp_path / "images")
    fewlabel.fit(images, data / "labels.csv", tmp_path / "run", init=dinov2, steps=0)
    Image.new("RGB", (9, 9)).save(images / "down/down00.png")
    for name in ("kept", "fresh"):
        fewlabel.fit(images, data / "labels.csv", tmp_path / name, init=dinov2, steps=0)
        fewlabel.cache(clear=True)
    found = [
        fewlabel.predict(tmp_path / name, images).confidences for name in ("kept", "fresh", "run")
    ]
    assert found[0] == pytest.approx(found[1], abs=0.02) and found[0] != pytest.approx(
        found[2], abs=0.02
    )


@pytest.mark.usefixtures("five_folds")
def test_an_audit_sample_is_a_test_set(finished, cli, data, tmp_path):
    (images, run, _), audit, labels = finished, tmp_path / "audit.csv", data / "labels.csv"
    cli("suggest", run, images, "--labels", labels, "--random", "-n", 20, "--out", audit)
    result = fewlabel.fit(images, labels, tmp_path / "run", test=fill_in(audit), init=run, steps=0)
    assert (result.test.count, result.images, result.unlabelled_used) == (20, 190, 178)


def test_an_audit_draws_no_image_that_the_model_learnt_from(finished, data, tmp_path):
    images, run, _ = finished
    learnt = [row["path"] for row in rows(data / "labels.csv")]
    for number, name in enumerate([*learnt, "down/down50.png"]):  # under other names, too
        shutil.copy(images / name, tmp_path / f"{number}.png")
    assert fewlabel.suggest(run, tmp_path, audit=True).paths == [f"{len(learnt)}.png"]


def test_test_images_of_a_labelled_group_are_not_scored(data, dinov2, tmp_path):
    def table(name, numbers):
        lines = [
            f"{k}/{k}{n:02}.png,{k},field {n // 2}" for k in ("down", "across") for n in numbers
        ]
        (tmp_path / name).write_text("\n".join(["path,label,Group", *lines]))
        return tmp_path / name

    labels, test = table("labels.csv", range(5)), table("test.csv", range(5, 8))
    result = fewlabel.fit(data / "train", labels, tmp_path / "run", test=test, init=dinov2, steps=0)
    assert result.test.count == 4 and "2 test images share a group" in result.notes[0]


def test_unsure_predictions_are_withheld(finished, cli, data, tmp_path):
    _, run, _ = finished
    least = float(np.median(fewlabel.predict(run, data / "test").confidences))
    cli("predict", run, data / "test", "--min-confidence", least, "--out", tmp_path / "p.csv")
    assert list(rows(tmp_path / "p.csv")[0]) == [
        "path",
        "label",
        "confidence",
        "unfamiliar",
        "anomaly_score",
    ]
    assert sum(not row["label"] for row in rows(tmp_path / "p.csv")) == 9
    assert fewlabel.predict(run, np.uint8([[[255, 0, 255]]] * 2)).unfamiliar == [True]


class Pixels(PixelMaskedEncoder):
    width = 3 * 16 * 16

    def features(self, images):
        return images.flatten(1)

    def stages(self):
        return []


def ramp(axis):
    return np.expand_dims(np.linspace(-40, 40, 16), (1 - axis, 2))


SCENES = {  # from a class, 0 or 1, and noise
    "unmirrored": lambda k, noise: ramp(0) + 40 * k + noise,
    "overhead": lambda k, noise: 40 * k + noise,
    "microscopy": lambda k, noise: 40 * k + noise * (abs(ramp(0)) + abs(ramp(1)) < 20),
}


@pytest.mark.parametrize("expected", SCENES)
def test_augmentations_are_chosen_by_the_evidence(expected, tmp_path):
    random = np.random.default_rng(0)
    for number in range(40):
        pixels = 100 + SCENES[expected](number % 2, random.normal(0, 10, (16, 16, 3)))
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{number % 2}/{number}.png")
    start = Bundle(None, Pixels(), Preprocessing(image_size=16, crop_fraction=1))
    store = FeatureStore(select_hardware("cpu", "float32"))
    assert choose_preset(start, 3 * 16 * 16, scan(tmp_path), store)[0] == expected


@pytest.mark.usefixtures("five_folds")
def test_the_choice_is_printed_and_can_be_overridden(cli, data, dinov2, tmp_path):
    fit = ["fit", data / "train", "--labels", data / "labels.csv", "--init", dinov2, "--steps", 1]
    assert "Using --augment" in cli(*fit, "--out", tmp_path / "auto").err
    told = cli(*fit, "--out", tmp_path / "told", "--augment", "microscopy", "colour")
    assert told.status == 0 and "Using --augment" not in told.err
    recipe = (tmp_path / "told" / "run.json").read_text()
    assert '"augment.transpose": 0.5' in recipe and '"augment.saturation": 0.0' in recipe
    assert cli(*fit, "--out", tmp_path / "no", "--augment", "sonar").status == 2
