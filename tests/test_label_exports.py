"""Labels as Label Studio, CVAT, pandas and Polars hand them over."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

from fewlabel.data.columns import USUAL_COLUMNS, Columns
from fewlabel.data.images.origins import InMemory
from fewlabel.data.labels.label_file import LabelFile, class_name
from fewlabel.data.labels.labelled import read_class_folders, read_labels
from fewlabel.data.scan import scan
from fewlabel.errors import InputError

A, B, C = "a.jpg", "plot/é (2).jpg", "c.jpg"
EXPECTED = {A: "rust", B: "scab"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images/plot").mkdir(parents=True)
    for name in (A, B, C):
        (tmp_path / "images" / name).touch()
    return tmp_path / "images"


@pytest.fixture
def read(folder):
    def labels(content, suffix="csv", **columns):
        file = folder.parent / f"labels.{suffix}"
        file.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return read_labels(file, scan(folder), folder, Columns(**columns)).labels

    return labels


def column(*labels):
    rows = (f'{name},"{label}"' for name, label in zip((A, B, C), labels, strict=False))
    return "\n".join(["path,label", *rows])


def task(image, *choices, cancelled=False):
    result = [{"from_name": "disease", "type": "choices", "value": {"choices": choices}}]
    return {
        "data": {"image": image, "label": "an older guess"},
        "annotations": [{"was_cancelled": cancelled, "result": result}],
        "predictions": [{"result": [{"from_name": "disease", "value": {"choices": ["mould"]}}]}],
    }


@pytest.mark.parametrize(
    "paths",
    [
        ("/data/upload/3/0a1b2c3d-a.jpg", "/data/upload/12/99887766-%C3%A9_2.jpg"),
        ("/data/local-files/?d=set/a.jpg", "/data/local-files/?d=set%2Fplot/%C3%A9%20%282%29.jpg"),
        ("s3://bucket/2024/a.jpg", "s3://bucket/2024/plot/é (2).jpg"),
        ("https://example.org/x/a.jpg?key=b/c.jpg", "https://example.org/x/plot/%C3%A9%20(2).jpg"),
    ],
)
def test_label_studio_in_each_format(paths, read):
    rows = [
        {"annotation_id": 1, "annotator": 1, "disease": label, "id": 7, "image": path}
        for path, label in zip((*paths, C), ("rust", "scab", None), strict=True)
    ]
    assert read(pd.DataFrame(rows).to_csv(index=False)) == EXPECTED
    assert read(rows, "json") == EXPECTED
    tasks = [task(paths[0], "rust"), task(paths[1], "scab"), task(C, "rust", cancelled=True)]
    assert read(tasks, "json") == EXPECTED


def test_cvat_tags(read):
    xml = f"""<?xml version="1.0" encoding="utf-8"?><annotations>
      <meta><task><labels><label><name>mould</name></label></labels></task></meta>
      <image id="0" name="{A}"><tag label="rust"><attribute name="x">y</attribute></tag></image>
      <image id="1" name="{B}"><box label="leaf"/><tag label="scab"/></image>
      <image id="2" name="{C}"/></annotations>"""
    assert read(xml, "xml") == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        f"filename, rust, scab, Unlabeled\n{A}, 1, 0, 0\n{B}, 0, 1, 0\n{C}, 0, 0, 1\n",
        f",image,label_rust,label_scab\n0,{A},True,False\n1,{B},False,True\n",
        f"Survey\n;rust;scab;age\n{A};1,00;;0\n{B};0.0;1.0e+00;31\n{C};0;0;5\n",
    ],
)
def test_a_column_for_each_class(content, read, folder):
    assert read(content) == EXPECTED
    with pytest.raises(InputError, match="column for each class"):
        LabelFile(folder.parent / "labels.csv", scan(folder), folder, USUAL_COLUMNS)


def test_flags_in_a_metadata_file_do_not_replace_class_folders(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").touch()
    (tmp_path / "metadata.csv").write_text("file_name,dark,blurry\na/1.png,1,0\nb/1.png,0,1\n")
    assert read_class_folders(tmp_path).counts() == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["1.0", "2.0", "nan"], ["1", "2"]),
        (["1", "1.0", "cat"], ["1", "1", "cat"]),
        (["1.0", "1.5", "<NA>"], ["1.0", "1.5"]),
        (["TRUE", "True", "false"], ["TRUE", "TRUE", "false"]),
        (["['cat']", "NA", "[]"], ["cat", "NA"]),
        (["1", "5", "1,5"], ["1", "5", "1,5"]),
        (["bird", "tench, Tinca", "[0, 9]"], ["bird", "tench, Tinca", "[0, 9]"]),
    ],
)
def test_what_pandas_and_spreadsheets_did_is_undone(written, meant, read):
    assert read(column(*written)) == dict(zip((A, B, C), meant, strict=False))


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        (column("['a', 'b']"), "csv", "line 2.*several labels"),
        (column("['a' 'b']"), "csv", "several labels"),
        (f"file,x,y\n{A},0,1\n{C},1,1", "csv", r"line 3.*several labels \('x', 'y'\)"),
        (f"file,x,y,z\n{A},1,0,0\n{B},0,1,0\n{C},0,0,l", "csv", "line 4: 'z' is 'l'"),
        (f"file,x,y\n{A},1,0\n{C},0,1\nTotal,9,9", "csv", "line 4: 'x' is '9'"),
        ("path,label\n20240101-a.jpg,x", "csv", "is not an image"),
        ([task(A, "x"), task(C, "x", "y")], "json", "item 2.*several labels"),
        ([{"image": A, "choice": {"choices": ["x", "y"]}}], "json", "several labels"),
        ([{"image": A, "label": [{"x": 1, "rectanglelabels": ["x"]}]}], "json", "a box"),
        ([{"data": 1, "annotations": 2}], "json", "not laid out"),
        ({"images": [], "annotations": []}, "json", "not a list"),
        pytest.param("[" * 100_000, "json", "not valid JSON", id="deep"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><annotations>&b;</annotations>', "xml", "DOCTYPE"),
        ('<annotations><image><box label="x"/></image></annotations>', "xml", "no image with a"),
        ("<annotations><image>", "xml", "cannot be read as XML"),
    ],
)
def test_unclear_exports_are_refused(content, suffix, message, read):
    with pytest.raises(InputError, match=message):
        read(content, suffix)


@pytest.mark.parametrize(
    "typed", ["nan", "['cat']", "-1", "NA", "unlabelled", "cat;dog", "cat dog"]
)
def test_a_typed_class_must_read_back(typed):
    with pytest.raises(InputError, match="Type another"):
        class_name(typed, ["cat", "dog"])


def given(images, labels, **columns):
    found = scan(images, path_column=columns.get("path"))
    return read_labels(InMemory(labels), found, images, Columns(**columns)).labels


@pytest.mark.parametrize("library", [pd, pl])
def test_frames_and_series(library, folder):
    paths = [str(folder / name) for name in (B, C, A)]
    frame = library.DataFrame({"mask": [C] * 3, "scan": paths, "grade": [2.0, None, 1.0]})
    by_path = {paths[0]: "2", paths[2]: "1"}
    assert given(folder, frame, path="scan", label="grade") == {A: "1", B: "2"}
    assert given(InMemory(frame), frame, path="scan", label="grade") == by_path
    for images in (frame["scan"], frame[["scan", "grade"]]):
        for labels in (frame["grade"], frame[["grade"]]):
            assert given(InMemory(images), labels) == by_path
    arrays = InMemory(np.zeros((3, 4, 4, 3)))
    assert given(arrays, frame[["scan", "grade"]], label="grade") == {"0": "2", "2": "1"}
    one_hot = library.DataFrame({"file": [A, B], "rust": [1, 0], "scab": [0, 1]})
    assert given(folder, one_hot) == EXPECTED
    with pytest.raises(InputError, match="'mask', 'scan' could each"):
        scan(InMemory(frame))
    with pytest.raises(InputError, match="as label_column"):
        given(folder, frame[["scan", "grade"]])
    with pytest.raises(InputError, match="empty in row 1"):
        scan(InMemory(library.Series([A, None])))


def test_an_index_of_pandas_counts_only_if_it_holds_the_paths(folder):
    labels = pd.Series([1, pd.NA, 2], index=[A, C, B], dtype="Int64")
    assert given(folder, labels) == {A: "1", B: "2"}
    assert given(folder, labels.to_frame("class")) == {A: "1", B: "2"}
    assert given(InMemory([B, C, A]), labels) == {A: "1", B: "2"}
    shuffled = pd.Series([np.full((2, 2), n) for n in range(3)], index=[2, 0, 1])
    assert [item.image()[0, 0] for item in scan(InMemory(shuffled)).values()] == [0, 1, 2]
    assert given(InMemory(shuffled), labels) == {"0": "1", "2": "2"}
