"""Inputs that would hang, or take time and memory out of all proportion."""

import io
import os
import tarfile

import pytest
import torch
from PIL import Image

from fewlabel.classify import audit
from fewlabel.data.columns import USUAL_COLUMNS
from fewlabel.data.images.decode import decode_whole, decoded_or_reason
from fewlabel.data.images.fingerprints import fingerprint
from fewlabel.data.labels.label_file import LabelFile
from fewlabel.data.labels.labelled import read_class_folders, read_labels, read_test
from fewlabel.data.scan import scan
from fewlabel.errors import InputError
from fewlabel.losses.numerics import unit


def reason(path):
    return decoded_or_reason(lambda origin: decode_whole(origin, side=8), path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_pipes_are_never_opened(tmp_path):
    for name in ("images/a.png", "shards/a.tar", "a.npy", "a.csv", "sets/x/metadata.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        os.mkfifo(tmp_path / name)
    (tmp_path / "sets/x/a.png").touch()
    folder, table = tmp_path / "images", tmp_path / "a.csv"
    images = scan(folder)
    assert "pipe" in reason(images["a.png"]) and fingerprint(images)
    for attempt in (
        lambda: scan(tmp_path / "shards"),
        lambda: scan(tmp_path / "a.npy"),
        lambda: read_labels(table, images, folder),
        lambda: read_test(table, images, folder),
        lambda: read_class_folders(tmp_path / "sets"),
        lambda: LabelFile(table, images, folder, USUAL_COLUMNS),
    ):
        with pytest.raises(InputError, match=r"is a (pipe|stream)"):
            attempt()
    assert table.is_fifo()


@pytest.mark.parametrize(("name", "ending"), [("a.csv", "\n"), ("a.csv", "\r"), ("a.jsonl", "\n")])
def test_too_many_rows_are_refused_before_one_is_parsed(name, ending, tmp_path, monkeypatch):
    (tmp_path / name).write_text(ending * 6_600_000, newline="")
    monkeypatch.delattr("fewlabel.data.labels.sheets._text_lines")
    with pytest.raises(InputError, match="over 5,000,000 rows"):
        read_labels(tmp_path / name, {}, tmp_path)


def test_a_name_of_many_dots_finds_its_label(tmp_path):
    name = "a" + ".x" * 5000 + ".png"
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for each in (name, "a.x.cls"):
            entry = tarfile.TarInfo(each)
            entry.size = 3
            tar.addfile(entry, io.BytesIO(b"cat"))
    assert read_class_folders(tmp_path / "a.tar").labels == {name: "cat"}


@pytest.mark.parametrize("size", [(1, 1_000_001), (1_000_001, 1)])
def test_a_thread_of_pixels_is_skipped(size, tmp_path):
    Image.new("1", size).save(tmp_path / "a.png")
    assert "limit for a side" in reason(tmp_path / "a.png")


def test_the_search_for_copies_is_linear_in_their_number(monkeypatch):
    random = torch.Generator().manual_seed(0)
    pictures = torch.randn(103, 256, generator=random)
    shown = torch.tensor([3, *[0, 1, 2] * 2000, *range(3, 103)])
    details = unit(pictures[shown] + 0.1 * torch.randn(len(shown), 256, generator=random))
    compared, nearest = [], audit.nearest

    def counted(known, queries, k):
        compared.append(len(known) * len(queries))
        return nearest(known, queries, k=k)

    monkeypatch.setattr(audit, "nearest", counted)
    crowds = [list(range(first, 6001, 3)) for first in (1, 2, 3)]
    assert audit.near_copies(details) == [[0, 6001], *crowds]
    assert sum(compared) < 600 * len(details)
    assert audit.near_copies(torch.zeros(3, 256)) == []
