"""`search`, and `predict --sort-into`."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image

import fewlabel
from fewlabel.runtime.cache import cache_folder

QUERY = "down/down03.png"


def test_search_ranks_by_cosine_and_embeds_once(cli, data, run, tmp_path, monkeypatch):
    images = shutil.copytree(data / "train", tmp_path / "images")
    embedded = fewlabel.embed(run, images, precision="float32")
    vectors = embedded.embeddings / np.linalg.norm(embedded.embeddings, axis=1, keepdims=True)
    order = np.argsort(-vectors @ vectors[embedded.paths.index(QUERY)])[:5]
    words = ["search", run, images, images / QUERY, "-n", 5, "--precision", "float32"]
    found = cli(*words, "--out", tmp_path / "found.csv", "--json").json
    assert found["paths"] == [embedded.paths[row] for row in order] and found["paths"][0] == QUERY
    rows = list(csv.reader((tmp_path / "found.csv").read_text().splitlines()))
    assert rows[:2] == [["path", "similarity"], [QUERY, "1.0000"]]

    monkeypatch.setattr("fewlabel.features.store.extract", None)
    assert f"1.000  {QUERY}" in cli(*words, "--out", tmp_path / "sheet.png").out
    assert min(Image.open(tmp_path / "sheet.png").size) > 400
    fewlabel.cache(clear=True)
    assert not list(cache_folder().glob("*.features"))


def test_search_refusals(cli, data, dinov2, tmp_path):
    (broken := tmp_path / "broken.png").touch()
    good = data / "train" / QUERY
    for phrase, *words in [
        ("cannot be read", broken),
        ("not a file", data),
        (".csv for a table", good, "--out", tmp_path / "found.pdf"),
        ("replace the query", broken, "--out", broken, "--overwrite"),
    ]:
        outcome = cli("search", dinov2, data / "train", *words)
        assert outcome.status == 2 and phrase in outcome.err


@pytest.fixture(scope="module")
def run(data, dinov2, tmp_path_factory):
    names = {"across": "../up", "checks": ".._up", "down": "/unsure"}
    labels = {f"{k}/{k}0{n}.png": name for k, name in names.items() for n in range(4)}
    out = tmp_path_factory.mktemp("sorting") / "run"
    return fewlabel.fit(data / "train", labels, out, init=dinov2, steps=0, report=False).model


def test_each_class_gets_a_folder_of_links_inside_the_target(run, cli, data, tmp_path):
    images, out = shutil.copytree(data / "train", tmp_path / "images"), tmp_path / "sorted"
    shutil.copy(images / QUERY, images / QUERY.replace("/", "_"))
    predictions = fewlabel.predict(run, images, sort_into=out)
    folders = {link.resolve(): link.parent for link in out.glob("*/*")}
    pairs = {
        (label, folders[images / p])
        for p, label in zip(predictions.paths, predictions.labels, strict=True)
        if folders[images / p].name != "_unfamiliar"
    }
    assert len(folders) == 49 and len(pairs) == len({folder for _, folder in pairs}) == 3
    assert sorted(tmp_path.iterdir()) == [images, out] and not (out / "_unsure").exists()

    words = ["predict", run, images, "--sort-into", out, "--min-confidence", 1]
    assert "--overwrite" in cli(*words).err
    assert cli(*words, "--overwrite").status == 0
    assert {link.parent.name for link in out.glob("*/*")} == {"_unsure"}
    (out / "_unsure" / "notes.txt").write_text("mine")
    assert "files of your own" in cli(*words, "--overwrite").err
    assert "overlaps" in cli("predict", run, images, "--sort-into", images / "sorted").err


def test_with_no_output_the_answers_are_printed(run, cli, data):
    image = data / "train" / QUERY
    answer = fewlabel.predict(run, image)
    (label,), (confidence,) = answer.labels, answer.confidences
    assert cli("predict", run, image).out.startswith(f"down03.png: {label} ({confidence:.0%} sure")
    (row,) = cli("predict", run, image, "--json").json["predictions"]
    assert (row["label"], row["anomaly_score"]) == (label, answer.anomaly_scores[0])


def test_a_second_prediction_of_a_folder_reads_no_image(run, data, monkeypatch):
    monkeypatch.setattr("fewlabel.features.answers._WORTH_STORING", 48)
    first = fewlabel.predict(run, data / "train")
    monkeypatch.setattr("fewlabel.features.extract._finite_features", None)
    assert fewlabel.predict(run, data / "train") == first
