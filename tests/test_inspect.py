"""Faults are planted in a collection, and the audit must find those and no others."""

import shutil

import numpy as np
import pytest
from PIL import Image

import fewlabel

pytestmark = pytest.mark.usefixtures("five_folds")
TINTS = {"earth": (150, 110, 70), "leaf": (70, 150, 80), "water": (60, 90, 160)}


def scene(tint, random):
    detail = Image.fromarray(random.normal(0, 30, (12, 12)).astype(np.float32)).resize((64, 48))
    pixels = np.asarray(detail)[..., None] + tint + random.normal(0, 4, 3)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("clean"), np.random.default_rng(0)
    for part, count in (("train", 20), ("test", 3)):
        for name, tint in TINTS.items():
            (root / part / name).mkdir(parents=True)
            for number in range(count):
                scene(tint, random).save(root / part / name / f"{number:02}.png")
    return root


@pytest.fixture(scope="module")
def spoilt(clean, tmp_path_factory):
    root = shutil.copytree(clean, tmp_path_factory.mktemp("spoilt") / "data")
    train, test = root / "train", root / "test"
    shutil.copy(train / "earth/00.png", train / "earth/copy.png")
    Image.open(train / "leaf/01.png").resize((96, 72)).save(train / "leaf/resized.jpg")
    shutil.copy(train / "water/02.png", test / "water/leak.png")
    Image.open(train / "water/03.png").save(test / "water/saved again.jpg")
    (train / "water/04.png").rename(train / "earth/wrong.png")
    Image.new("L", (64, 48)).save(train / "leaf/lens cap.png")
    scene((240, 20, 240), np.random.default_rng(1)).save(train / "leaf/stray.png")
    (train / "leaf/cut.png").write_bytes((train / "leaf/00.png").read_bytes()[:99])
    return root


def audit(cli, root, *options):
    return cli(
        "inspect", root / "train", "--labels", root / "train", "--test", root / "test", *options
    )


def test_a_clean_collection_raises_no_alarm(cli, clean):
    found = audit(cli, clean, "--json").json
    alarms = ("duplicates", "near_duplicates", "test_in_training", "outliers", "suspect_labels")
    assert [found[name] for name in (*alarms, "skipped")] == [[]] * 6
    assert (found["sizes"], found["counts"]) == ({"64x48": 60}, dict.fromkeys(TINTS, 20))


def test_every_planted_fault_is_found(cli, spoilt):
    outcome = audit(cli, spoilt, "--json")
    found = outcome.json
    assert found["duplicates"] == [["earth/00.png", "earth/copy.png"]]
    assert found["near_duplicates"] == [["leaf/01.png", "leaf/resized.jpg"]]
    leaks = [(leak["training"], leak["exact"]) for leak in found["test_in_training"]]
    assert leaks == [("water/02.png", True), ("water/03.png", False)]
    assert found["outliers"] == ["leaf/lens cap.png", "leaf/stray.png"]
    suspects = {each["path"]: each["likely"] for each in found["suspect_labels"]}
    assert suspects.keys() - set(found["outliers"]) == {"earth/wrong.png"}
    assert suspects["earth/wrong.png"] == "water"
    assert [each["path"] for each in found["skipped"]] == ["leaf/cut.png"]
    assert found["kinds"] == {"uint8, 3 bands": 63, "uint8, 1 band": 1}
    assert "leak.png is an exact copy of water/02.png" in outcome.err


def test_a_model_can_judge_the_labels(spoilt, dinov2):
    found = fewlabel.inspect(spoilt / "train", labels=spoilt / "train", model=dinov2)
    assert "earth/wrong.png" in [each.path for each in found.suspect_labels]


def test_copies_with_two_labels_are_named(spoilt):
    labels = {"earth/00.png": "earth", "earth/copy.png": "leaf"}
    found = fewlabel.inspect(spoilt / "train", labels=labels)
    assert [each.likely for each in found.suspect_labels] == ["leaf", "earth"]


def test_fit_warns_of_copies_in_the_test_set(clean, spoilt, dinov2, tmp_path):
    def warnings(root, out):
        options = {"test": root / "test", "steps": 0, "init": dinov2}
        result = fewlabel.fit(root / "train", root / "train", tmp_path / out, **options)
        return [note for note in result.notes if "copies of training" in note]

    assert warnings(clean, "clean") == []
    (warning,) = warnings(spoilt, "spoilt")
    assert "(1, 1 of them labelled)" in warning and "leak.png" in warning


def test_a_flat_test_folder_is_searched_too(spoilt):
    found = fewlabel.inspect(spoilt / "train", test=spoilt / "test" / "water")
    assert [leak.training for leak in found.test_in_training] == ["water/02.png", "water/03.png"]


def test_a_crowd_of_copies_is_counted_whole_and_searched_in_part(monkeypatch):
    random = np.random.default_rng(0)
    images = [scene(TINTS["leaf"], random)] * 250 + [scene(TINTS["water"], random)]
    searched = []
    monkeypatch.setattr(
        "fewlabel.classify.audit.outliers", lambda vectors: searched.append(len(vectors)) or []
    )
    found = fewlabel.inspect(images, labels=["leaf"] * 250 + ["water"])
    assert found.counts == {"leaf": 250, "water": 1} and searched[0] <= 101
