"""Excel, Windows, and linear algebra that gives up."""

import io
import shutil
import sys
from pathlib import Path

import numpy as np
import openpyxl
import psutil
import pytest
import torch

import fewlabel
from fewlabel.cli.main import main
from fewlabel.data.labels.tables import write_table
from fewlabel.losses.numerics import eigenpairs

CLASSES = {"across": "abîmé", "checks": "=1+1", "down": "病"}


@pytest.fixture(scope="module")
def root(data, dinov2, tmp_path_factory):
    root = tmp_path_factory.mktemp("accents")
    for old, new in CLASSES.items():
        shutil.copytree(data / "test" / old, root / "images" / new)
    images = root / "images"
    fewlabel.fit(images, images, root / "run", init=dinov2, steps=0, image_size=16, report=False)
    return root


def test_a_workbook_has_text_as_text_and_numbers_as_numbers(root, tmp_path):
    result = fewlabel.predict(root / "run", root / "images", tmp_path / "all.XLSX")
    header, *rows = openpyxl.load_workbook(tmp_path / "all.XLSX").active.rows
    assert [cell.value for cell in header] == [
        "path",
        "label",
        "confidence",
        "unfamiliar",
        "anomaly_score",
    ]
    assert {tuple(cell.data_type for cell in row) for row in rows} == {("s", "s", "n", "n", "n")}
    assert {row[0].value: row[1].value for row in rows} == dict(
        zip(result.paths, result.labels, strict=True)
    )


def test_a_suggested_workbook_is_read_back(root, tmp_path):
    fewlabel.suggest(root / "run", root / "images", out := tmp_path / "next.xlsx", n=18)
    workbook = openpyxl.load_workbook(out)
    for path, label, _ in workbook.active.iter_rows(min_row=2):
        label.value = "x" + path.value.split("/")[0]
    workbook.save(out)
    counts = fewlabel.inspect(root / "images", labels=out).counts
    assert counts == {f"x{name}": 6 for name in CLASSES.values()}


def test_a_workbook_takes_any_name_and_any_number_of_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("fewlabel.data.labels.tables._ROWS_A_SHEET", 2)
    write_table(tmp_path / "a.xlsx", ["path"], [["a\x01"], ["b\udcff"], ["#N/A"]])
    cells = [cell for sheet in openpyxl.load_workbook(tmp_path / "a.xlsx") for (cell,) in sheet]
    assert [cell.value for cell in cells] == ["path", "a\ufffd", "b\ufffd", "path", "#N/A"]
    assert cells[-1].data_type == "s"


def test_a_csv_file_with_accents_stays_plain_utf_8_and_names_the_workbook(tmp_path, capsys):
    write_table(tmp_path / "a.csv", ["label"], [["ripe"]])
    assert not capsys.readouterr().err
    write_table(tmp_path / "a.csv", ["label"], [["mûr"]])
    assert ".xlsx" in capsys.readouterr().err
    assert (tmp_path / "a.csv").read_bytes() == "label\r\nmûr\r\n".encode()


def test_a_console_with_a_code_page_shows_what_it_can(root, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(console := io.BytesIO(), encoding="cp1252"))
    with pytest.raises(SystemExit) as ending:
        main(["inspect", str(root / "images"), "--labels", str(root / "images")])
    sys.stdout.flush()
    shown = console.getvalue().decode("cp1252")
    assert not ending.value.code and "abîmé" in shown and r"\u75c5" in shown


@pytest.mark.skipif(sys.platform == "darwin", reason="psutil lists no mapped files there")
def test_a_loaded_model_keeps_no_file_mapped(root):
    model = fewlabel.load(root / "run")
    mapped = [Path(each.path) for each in psutil.Process().memory_maps()]
    assert model.classes and not [path for path in mapped if path.is_relative_to(root)]


def test_eigenpairs_are_found_where_lapack_gives_up(monkeypatch):
    plain = torch.linalg.eigh

    def giving_up(matrix):
        if (matrix.diagonal() == 0).any():
            raise torch.linalg.LinAlgError("failed to converge")
        return plain(matrix)

    monkeypatch.setattr(torch.linalg, "eigh", giving_up)
    features = np.random.default_rng(0).normal(size=(12, 64)) * (np.arange(64) % 9 == 0)
    covariance = torch.from_numpy(features).T.cov()
    values, vectors = eigenpairs(covariance)
    torch.testing.assert_close(vectors * values @ vectors.T, covariance)
    result = fewlabel.FewLabelClassifier().fit(features, [0, 1] * 6)
    assert result.predict(features).shape == (12,)
