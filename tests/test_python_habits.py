"""Frames in and out, a fit without a folder, and embeddings in place of images."""

import tempfile
from pathlib import Path

import numpy as np
import pandas
import polars
import pytest
import torch

import fewlabel
from fewlabel.data import embeddings
from fewlabel.data.images import fingerprints
from fewlabel.data.images.origins import InMemory
from fewlabel.data.labels.labelled import Labelled, read_labels
from fewlabel.data.scan import scan

pytestmark = pytest.mark.usefixtures("five_folds")
TRUTH = np.arange(300) % 3
VECTORS = (np.eye(3, 8)[TRUTH] + np.random.default_rng(0).normal(0, 0.1, (300, 8))).astype("f4")
PATHS = [f"photos/{number}.jpg" for number in range(300)]
FEW = [*TRUTH[:9], *[-1] * 291]
CLASSES = [str(number) for number in TRUTH]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    np.save("vectors.npy", VECTORS)
    np.savez("vectors.npz", embeddings=VECTORS, paths=PATHS)
    for name, rows in (("labels.csv", range(9)), ("test.csv", range(200, 300))):
        Path(name).write_text("path,label\n" + "".join(f"{PATHS[n]},{TRUTH[n]}\n" for n in rows))


@pytest.mark.parametrize("library", [pandas, polars])
def test_frames_go_in_and_come_out_with_no_folder_named(library, data, dinov2):
    paths = sorted(map(str, (data / "test").glob("*/*.png")))
    labels = [Path(path).parent.name if n % 2 else None for n, path in enumerate(paths)]
    frame = library.DataFrame({"photo": paths, "mask": paths[::-1], "label": labels})
    options = {"init": dinov2, "steps": 0, "image_size": 16, "report": False}
    result = fewlabel.fit(frame, frame, path_column="photo", **options)
    assert result.counts == {"across": 3, "checks": 3, "down": 3}

    def as_frame(answer):
        table = getattr(answer, f"to_{library.__name__}")()
        assert isinstance(table, library.DataFrame) and table["path"].to_list() == answer.paths
        return table

    model, photos = result.model, frame["photo"]
    predictions = fewlabel.predict(model, photos)
    assert as_frame(predictions)["label"].to_list() == predictions.labels
    assert list(as_frame(predictions).columns) == [
        "path",
        "label",
        "confidence",
        "unfamiliar",
        "anomaly_score",
    ]
    assert as_frame(fewlabel.search(model, photos, paths[0]))["similarity"][0] > 0.99
    assert len(as_frame(fewlabel.suggest(model, photos, n=4))) == 4
    embedded = as_frame(fewlabel.embed(model, photos))
    again = fewlabel.fit(embedded, dict(zip(paths, labels, strict=True)), report=False)
    from_result = fewlabel.predict(again.model, fewlabel.embed(model, photos))
    assert fewlabel.predict(again.model, embedded) == from_result and again.counts == result.counts
    scores = fewlabel.evaluate(model, data / "test", data / "test", shots=[1, 2], draws=1)
    assert getattr(scores, f"to_{library.__name__}")()["shots"].to_list() == [1, 2]


@pytest.mark.parametrize(
    "given",
    [
        VECTORS,
        VECTORS.tolist(),
        torch.tensor(VECTORS, dtype=torch.bfloat16, requires_grad=True),
        pandas.DataFrame(np.tile(VECTORS, 2), index=PATHS),
        polars.DataFrame(VECTORS),
        fewlabel.Embeddings(PATHS, VECTORS, []),
        "vectors.npy",
        [*map(tuple, VECTORS)],
        [*torch.tensor(VECTORS, requires_grad=True)],
        dict(zip(PATHS, VECTORS, strict=True)),
        pandas.Series([*VECTORS]),
        pandas.Series([*VECTORS]).to_numpy(),
        polars.Series(VECTORS),
        polars.DataFrame(VECTORS).with_columns(row=np.arange(300), note=polars.lit("x")),
    ],
    ids=lambda given: type(given).__module__,
)
def test_embeddings_in_any_form_give_a_classifier(given):
    result = fewlabel.fit(given, FEW, report=False)
    assert (result.images, result.estimate.accuracy, result.unlabelled_used) == (300, 1, 291)
    assert fewlabel.predict(result.model, given).labels == CLASSES


def test_a_file_of_embeddings_serves_the_command_line(cli):
    fit = ("fit", "vectors.npz", "--labels", "labels.csv", "--test", "test.csv", "--out", "run")
    outcome = cli(*fit, "--json")
    measured = {"accuracy": 1, "balanced_accuracy": 1, "count": 100, "auroc": None}
    assert outcome.json["test"] == measured
    assert " px" not in outcome.err and Path("run/report.html").exists()
    assert "not found" not in (again := cli("report", "run")).err and again.status == 0
    assert cli("predict", "run", "vectors.npz", "--out", "all.csv").status == 0
    assert pandas.read_csv("all.csv", index_col="path").label[PATHS].tolist() == TRUTH.tolist()
    for extra in ([], ["--random"]):
        suggest = ("suggest", "none", "vectors.npz", "--out", "next.csv", "--overwrite", "-n", 30)
        paths = cli(*suggest, *extra, "--labels", "labels.csv", "--json").json["paths"]
        assert len(set(paths) & set(PATHS[9:])) == 30
    np.savez("vectors.npz", embeddings=VECTORS + (np.arange(300) == 10)[:, None], paths=PATHS)
    assert "other data" in cli(*fit).err


def test_a_first_suggestion_from_embeddings_covers_the_classes():
    rows = fewlabel.suggest(None, VECTORS, n=3).paths
    assert sorted(TRUTH[int(row)] for row in rows) == [0, 1, 2]


def test_every_row_of_a_large_table_is_checked_and_hashed(monkeypatch):
    monkeypatch.setattr(embeddings, "_BLOCK", 100)
    monkeypatch.setattr(fingerprints, "_MOST_BYTES", 1000)
    changed = VECTORS.copy()
    changed[251, 0] += 1
    tables = (scan(InMemory(each), or_embeddings=True) for each in (VECTORS, changed))
    before, after = map(fingerprints.content_digest, tables)
    assert before != after and not before.startswith(fingerprints.SAMPLED)
    changed[251, 0] = np.inf
    with pytest.raises(fewlabel.InputError, match="'251' hold NaN or infinity"):
        fewlabel.suggest(None, changed)


def test_the_estimator_takes_embeddings():
    estimator = fewlabel.FewLabelClassifier().fit(pandas.DataFrame(VECTORS), pandas.DataFrame(FEW))
    assert estimator.score(VECTORS, TRUTH) == 1


def test_embeddings_are_refused_where_they_cannot_serve(data, dinov2):
    run, images = fewlabel.fit(VECTORS, FEW, report=False).model, data / "test"
    broken = np.where(np.arange(300)[:, None] == 7, np.nan, VECTORS)
    for call, message in [
        (lambda: fewlabel.predict(run, images), "these are images"),
        (lambda: fewlabel.predict(run, VECTORS[:, :5]), "8 numbers, and these have 5"),
        (lambda: fewlabel.fit(images, images, init=run), "these are images"),
        (lambda: fewlabel.evaluate(run, images, images, shots=1), "these are images"),
        (lambda: fewlabel.export(run, "out", format="timm"), "no encoder"),
        (lambda: fewlabel.embed(dinov2, "vectors.npz"), "holds embeddings"),
        (lambda: fewlabel.pretrain("vectors.npz", "out"), "holds embeddings"),
        (lambda: fewlabel.fit(VECTORS, FEW, steps=5), "Drop --steps"),
        (lambda: fewlabel.fit(VECTORS, FEW, test=images), "label file"),
        (lambda: fewlabel.fit(VECTORS, FEW, test=pandas.DataFrame(FEW)), "given for a path"),
        (lambda: fewlabel.report(run, images=images), "these are images"),
        (lambda: fewlabel.fit(broken, FEW), "'7' hold NaN"),
        (lambda: fewlabel.fit([[1.0, 2.0], [3.0]], [0, 1]), "one length"),
    ]:
        with pytest.raises(fewlabel.InputError, match=message):
            call()


def test_labels_with_keys_go_by_them_and_not_by_their_order(data, dinov2):
    ids, shuffled = [f"id{n}" for n in range(300)], np.random.default_rng(0).permutation(30)
    table = pandas.DataFrame({"path": ids, "label": TRUTH}).iloc[shuffled]
    for given in (pandas.DataFrame(VECTORS, index=ids), fewlabel.Embeddings(ids, VECTORS, [])):
        for labels in (table, table.set_index("path").label):
            assert fewlabel.fit(given, labels, report=False).estimate.accuracy == 1
    paths = sorted((data / "test").glob("*/*.png"))
    classes = [path.parent.name for path in paths]
    by_stem = pandas.DataFrame({"image_id": [path.stem for path in paths], "label": classes})
    by_name = pandas.Series(classes, index=[path.name for path in paths])
    by_order = pandas.DataFrame({"id": range(18), "label": classes})
    for labels in (by_stem[::-1], by_name[::-1], by_order):
        images = scan(source := InMemory(paths))
        assert read_labels(InMemory(labels), images, source).of(images) == classes


def test_a_frames_labels_are_no_feature_and_its_columns_keep_their_order():
    noise = pandas.DataFrame(np.random.default_rng(0).normal(size=(60, 4))).add_prefix("f")
    frame = noise.assign(label=100.0 * TRUTH[:60])
    result = fewlabel.fit(frame, frame, report=False)
    assert result.estimate.accuracy < 0.6 and len(fewlabel.predict(result.model, noise).paths) == 60
    with pytest.raises(fewlabel.InputError, match="that order"):
        fewlabel.predict(result.model, noise[noise.columns[::-1]])
    frame = frame.rename(columns={"label": "species"})
    with pytest.raises(fewlabel.InputError, match="'species' is among the embeddings"):
        fewlabel.fit(frame, frame["species"])


def test_classes_that_are_numbers_match_however_they_are_spelt():
    Path("labels.csv").write_text(
        "path,label\n" + "".join(f"{PATHS[n]},{n % 3}.0\n" for n in range(9))
    )
    result = fewlabel.fit("vectors.npz", "labels.csv", class_weights={"1.0": 2}, report=False)
    assert result.classes == ["0", "1", "2"]
    test = Labelled({"a": Path("a")}, {"a": "1.0"})
    assert test.named_as(Labelled({"b": Path("b")}, {"b": "1"})).labels == {"a": "1"}
