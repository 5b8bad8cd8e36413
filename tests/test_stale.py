"""No command answers from what it knew of an image that has since changed."""

import os
import shutil
import time

import numpy as np
import pytest
import torch
from PIL import Image

import fewlabel
from fewlabel.data.images import fingerprints
from fewlabel.data.images.origins import InMemory
from fewlabel.data.scan import scan
from fewlabel.runtime.process_group import ProcessGroup, using_group

pytestmark = pytest.mark.usefixtures("five_folds")
FROZEN = {"steps": 0, "image_size": 16, "report": False}


def write(path, seed):
    """Every file has the same size and the same time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype="u1")).save(
        path
    )
    os.utime(path, (1e9, 1e9))


@pytest.fixture
def fit(tmp_path, dinov2):
    for number in range(100):
        write(tmp_path / "images" / f"{number:02}.bmp", number)
    for folder, count in (("labels", 2), ("test", 50)):
        for number in range(2 * count):
            write(
                tmp_path / folder / "ab"[number // count] / f"{number:02}.bmp",
                1000 * count + number,
            )

    def run(images="images"):
        places = (tmp_path / name for name in (images, "labels", "run"))
        return fewlabel.fit(*places, test=tmp_path / "test", init=dinov2, **FROZEN)

    return run


@pytest.mark.parametrize("edited", ["images/01.bmp", "test/a/01.bmp", "labels/b/03.bmp"])
def test_any_image_edited_in_place_is_noticed(edited, fit, tmp_path):
    first = fit()
    shutil.copytree(tmp_path / "images", tmp_path / "copy")
    assert fit("copy") == first
    write(tmp_path / edited, 999)
    if edited.startswith("images"):
        with pytest.raises(fewlabel.InputError, match="other data"):
            fit()
    else:  # the index still holds, so the labels are fitted and tested again
        fit()
        assert (tmp_path / "run" / "previous" / "model.json").exists()


def test_a_collection_too_large_to_read_whole_gives_no_stale_model(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_MOST_BYTES", 10_000)
    assert fit() == fit()
    time.sleep(0.02)  # a tick of the file system's clock
    write(tmp_path / "images" / "01.bmp", 999)
    os.utime(tmp_path / "run" / "run.json")  # as saving a later stage does
    with pytest.raises(fewlabel.InputError, match=r"'01\.bmp' are newer than the finished run"):
        fit()


def test_any_row_of_an_array_counts():
    images = np.zeros((300, 8, 8, 3), np.uint8)
    before = fingerprints.content_digest(scan(InMemory(images)))
    images[299, 7, 7] = 1
    assert fingerprints.content_digest(scan(InMemory(images))) != before


def test_swapped_files_do_not_get_each_others_features(tmp_path, dinov2):
    for number, name in enumerate(("images/a.bmp", "images/b.bmp")):
        write(tmp_path / name, number)
    write(query := tmp_path / "query.bmp", 0)
    a, b, spare = (tmp_path / "images" / name for name in ("a.bmp", "b.bmp", "spare"))
    assert fewlabel.search(dinov2, a.parent, query).paths == ["a.bmp", "b.bmp"]
    for old, new in ((a, spare), (b, a), (spare, b)):
        old.rename(new)
    assert fewlabel.search(dinov2, a.parent, query).paths == ["b.bmp", "a.bmp"]
    time.sleep(0.02)
    write(b, 1), write(a, 0)  # the same files, with other contents
    assert fewlabel.search(dinov2, a.parent, query).paths == ["a.bmp", "b.bmp"]


def test_processes_that_find_other_images_are_refused(data, monkeypatch):
    found = []
    with using_group(processes := ProcessGroup(size=2)):
        monkeypatch.setattr(processes, "gather", lambda own: found.append(own) or [found[0], own])
        scan(data / "train"), scan(data / "train")
        with pytest.raises(fewlabel.InputError, match="Process 1 and the first disagree"):
            scan(data / "train" / "down")


def test_a_finished_run_on_a_dataset_is_not_taken_for_current(tmp_path, dinov2):
    images = torch.utils.data.TensorDataset(torch.rand(300, 3, 8, 8))
    fewlabel.fit(images, {0: "a", 1: "b"}, tmp_path, init=dinov2, **FROZEN)
    with pytest.raises(fewlabel.InputError, match="cannot tell if these images changed"):
        fewlabel.fit(images, {0: "a", 1: "b"}, tmp_path, init=dinov2, **FROZEN)
