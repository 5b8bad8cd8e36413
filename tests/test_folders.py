"""Folders as links, drives and data sets leave them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fewlabel.data.labels.labelled import (
    read_class_folders,
    read_labels,
    read_test,
    unknown_class_notes,
)
from fewlabel.data.scan import scan
from fewlabel.errors import InputError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def labels(root):
    return read_labels(root, scan(root), root).labels


def test_folders_that_link_to_each_other_are_read_once(tmp_path):
    names = [f"{folder}/1.png" for folder in "abcdef"]
    root = touch(tmp_path / "images", *names)
    for here in "abcdef":
        for there in "abcdef":
            (root / here / f"0 to {there}").symlink_to(root / there)
    assert list(scan(root)) == names
    (tmp_path / "labels.csv").write_text("path,label\na/0 to b/1.png,x\n")
    assert read_labels(tmp_path / "labels.csv", scan(root), root).labels == {"b/1.png": "x"}


def test_links_lead_out_but_not_up_or_round(tmp_path, capsys):
    touch(tmp_path, "store/cat/1.png", "store/dog/2.png", "images/own.png")
    root = tmp_path / "images"
    links = {"cat": "../store/cat", "dog": "../store/dog", "same.png": "own.png", "up": ".."}
    for name, target in (links | {"loop": "loop", "loop.png": "loop.png"}).items():
        (root / name).symlink_to(target)
    (tmp_path / "store/cat/friend").symlink_to("../dog")
    found = scan(root)
    assert list(found) == ["cat/1.png", "dog/2.png", "loop.png", "own.png", "same.png"]
    assert found["same.png"] == root / "own.png"
    assert "'loop': links that lead nowhere" in capsys.readouterr().err


@pytest.mark.parametrize("other", ["@eaDir", "ant/@eaDir/1.png", "$RECYCLE.BIN/S-1", "#recycle"])
def test_what_drives_keep_is_no_image(other, tmp_path):
    touch(tmp_path, "ant/1.png", "recycle/1.png", f"{other}/thumb.jpg")
    assert labels(tmp_path) == {"ant/1.png": "ant", "recycle/1.png": "recycle"}


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "test"), ("Training", "Validation"), ("x/seg_train", "x/seg_test")],
)
def test_each_use_takes_its_own_split(train, test, tmp_path):
    touch(tmp_path, *(f"{split}/{name}/1.png" for split in (train, test) for name in "ab"))
    assert labels(tmp_path) == {f"{train}/a/1.png": "a", f"{train}/b/1.png": "b"}
    held_out = read_test(tmp_path, scan(tmp_path), tmp_path)
    assert held_out.labels == {f"{test}/a/1.png": "a", f"{test}/b/1.png": "b"}
    with pytest.raises(InputError, match="splits of a data set, not classes"):
        read_class_folders(tmp_path)


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("bus train", "bus train"),
        ("valid invalid", "valid invalid"),
        ("blood_test freight_train cat", "blood_test freight_train cat"),
        ("data/set/a data/set/b/day1", "a b"),
        ("a b _unsure Unlabeled test/a", "a b"),
        ("train/a train/b unlabelled", "a b"),
        ("0 1 -1 Ignore* unclassified", "0 1"),
        ("-1 1", "-1 1"),
        ("nan roti ro\u200bti", "nan roti roti"),
        ("a/day1", "a"),
    ],
)
def test_which_folders_are_classes(folders, classes, tmp_path):
    touch(tmp_path, *(f"{folder}/1.png" for folder in folders.split()))
    assert sorted(labels(tmp_path).values()) == sorted(classes.split())


def test_a_class_without_images_is_named(tmp_path, capsys):
    touch(tmp_path, "a/1.png", "a/2.cr2", "b/1.png", "lesion/1.xyz")
    (tmp_path / "none").mkdir()
    assert set(labels(tmp_path).values()) == {"a", "b"}
    said = capsys.readouterr().err
    assert "'lesion', 'none'" in said and "'.xyz'" in said and said.count("'a/2.cr2'") == 1


def test_a_class_without_test_images_is_named(tmp_path):
    train = read_class_folders(touch(tmp_path / "one", "ant/1.png", "bee/1.png"))
    test = read_class_folders(touch(tmp_path / "two", "ant/1.png"))
    (note,) = unknown_class_notes(test, train, Path("two"))
    assert "no test images of 'bee'" in note
    assert unknown_class_notes(train, train, Path("one")) == []


@pytest.mark.parametrize("other", ["thumbnails", "test", "train/cat"])
def test_a_folder_that_is_seldom_a_class_is_refused(other, tmp_path):
    with pytest.raises(InputError, match=f"{other.partition('/')[0]} may be a class"):
        labels(touch(tmp_path, "a/1.png", "b/1.png", f"{other}/1.png"))


@pytest.mark.parametrize(
    ("photos", "drawings", "are_masks"),
    [
        ("good/1.jpg crack/1.jpg", "mask/crack/1.png", True),
        ("train/good/1.png test/cut/1.png", "ground_truth/cut/1_mask.png", True),
        ("a/images/1.png b/images/1.png", "a/masks/1.jpg b/masks/1.jpg", True),
        ("a/1.png b/1.png", "a/1_mask.png a/1_mask_1.png", True),
        ("mask/1.png no_mask/1.png", "", False),
        ("", "mask/1.png hat/1.png", False),
        ("photo/1.png", "drawing/1.png", False),
    ],
)
def test_masks_are_known_by_their_names_and_pixels(photos, drawings, are_masks, tmp_path):
    photo = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)
    drawing = np.pad(np.full((10, 10), 255, np.uint8), 11)
    files = {name: tmp_path / name for name in f"{photos} {drawings}".split()}
    for name, file in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo if name in photos.split() else drawing).save(file)
    assert list(scan(tmp_path)) == sorted(photos.split() if are_masks else files)
