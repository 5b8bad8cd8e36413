"""Several classes an image: reading the labels, the scores, and one small run from end to end."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from browsing import chromium, labelling, watched
from learners import spaces_of
from narrow import frozen_by_default
from PIL import Image
from playwright.sync_api import expect
from sklearn import metrics

import fewlabel
from fewlabel.classify.multi_label.final import folds
from fewlabel.classify.multi_label.scores import Outcomes
from fewlabel.classify.multi_label.thresholds import best_thresholds, platt_scaling
from fewlabel.data.columns import Columns
from fewlabel.data.images.origins import InMemory
from fewlabel.data.label_syntax import SEVERAL_CLASSES
from fewlabel.data.labels.label_file import LabelFile
from fewlabel.data.labels.labelled import read_labels
from fewlabel.data.scan import scan
from fewlabel.errors import InputError
from fewlabel.tasks import MULTI_LABEL

pytestmark = pytest.mark.xdist_group("processes")
SEVERAL = Columns(syntax=SEVERAL_CLASSES)
COLOURS = ("blue", "green", "red")
A, B, C, D = (f"{number:02}.png" for number in range(4))


def colours_of(number):
    return [name for at, name in enumerate(COLOURS) if number >> at & 1]


def label_of(number):
    return ";".join(colours_of(number)) or "none"


def saved(path):
    return {row["path"]: row["label"] for row in csv.DictReader(path.read_text().splitlines())}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Each colour is bright or dim by one bit of the image's number."""
    folder, random = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for number in range(96):
        levels = [170 if name in colours_of(number) else 70 for name in reversed(COLOURS)]
        pixels = random.normal(levels, 20, (16, 16, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:02}.png")
    return folder


@pytest.fixture(scope="module")
def run(images, dinov2, tmp_path_factory):
    root = tmp_path_factory.mktemp("multi")
    rows = [f"{number:02}.png,{label_of(number)}" for number in range(96)]
    (root / "labels.csv").write_text("\n".join(["path,label", *rows[:24]]))
    (root / "test.csv").write_text("\n".join(["path,label", *rows[80:]]))
    with frozen_by_default():
        options = {"init": dinov2, "image_size": 16, "test": root / "test.csv"}
        return fewlabel.fit(images, root / "labels.csv", root / "run", multi_label=True, **options)


@pytest.fixture
def read(images, tmp_path):
    def read_text(text, columns=SEVERAL, name="labels.csv"):
        (tmp_path / name).write_text(text)
        return read_labels(tmp_path / name, scan(images), images, columns).labels

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        f"path,label\n{A},y; x\n{B},y;\n{C},None\n{D},",
        f"path,label\n{A},x|y\n{B},y\n{C},;\n{D},nan",
        f'path;label\n{A};"x;y"\n{B};y\n{C};none',
        f"path,label\n{A},y\n{B},y\n{A},x\n{A},y\n{C},none\n{D},",
        f"path,x,y\n{A},1,1\n{B},0,1\n{C},0,0\n{D},,",
        f"path,x,y,none,fold\n{A},1,1,,1\n{B},,1,,2\n{C},,,1,3\n{D},,,,4",
        f"path,labels\n{A},\"['x', 'y']\"\n{B},['y']\n{C},[]\n{D},",
    ],
)
def test_each_layout_tells_no_class_from_no_label(text, read):
    assert read(text) == {A: "x;y", B: "y", C: "none"}


@pytest.mark.parametrize(
    "labels",
    [
        [["1", "0"], {1}, [], None],
        ["0;1", 1, "none", -1],
        np.array([[1, 1], [0, 1], [0, 0], [-1, -1]]),
        pd.DataFrame({"0": [1, 0, 0, None], "1": [1, 1, 0, None]}),
        pd.DataFrame({"label": [[0, 1], [1], [], None]}),
    ],
)
def test_labels_in_python(labels, images):
    paths = InMemory([images / name for name in (A, B, C, D)])
    found = read_labels(InMemory(labels), scan(paths), paths, SEVERAL)
    assert list(found.labels.values()) == ["0;1", "1", "none"]
    assert found.counts() == {"0": 1, "1": 2}


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (f"path,label\n{A},none;x", "line 2.*has no class"),
        (f"path,label\n{A},x\n{A},none", "line 3.*has no class"),
        (f"path,label\n{A},x;y\n{B},X", "only in case"),
        (f"path,label\n{A},x;#N/A", "spreadsheet's error"),
        (f'path,label\n{A},"[0, 1, 0]"', "a 0 or 1 for each class"),
        (f"path,x,y,z\n{A},1,1,1\n{B},0,1,0\n{C},1,0,-1\n{D},0,0,0", "line 4: 'z' is '-1'"),
    ],
)
def test_labels_that_would_be_misread_are_refused(text, why, read):
    with pytest.raises(InputError, match=why):
        read(text)


def test_class_folders_are_refused(data):
    with pytest.raises(InputError, match="which other classes"):
        read_labels(data / "train", scan(data / "train"), data / "train", SEVERAL)


def test_without_the_flag_such_a_file_names_it(read):
    for text in (f"path,label\n{A},x;y", f"path,label\n{A},x\n{A},y", f"path,x,y\n{A},1,1"):
        with pytest.raises(InputError, match="--multi-label"):
            read(text, Columns())


def test_edits_of_repeated_rows_keep_the_other_classes_and_can_be_undone(images, tmp_path):
    (path := tmp_path / "labels.csv").write_text(f"path,label\n{A},x\n{A},y\n{B},x\n")
    file = LabelFile(path, scan(images), images, SEVERAL)
    change = file.replace_class("x", "", note_old=True)
    assert file.labelled.labels == {A: "y"}
    file.revert(change)
    assert file.labelled.labels == {A: "x;y", B: "x"}


def test_scores_agree_with_scikit_learn_even_with_ties():
    generator = torch.Generator().manual_seed(0)
    chances = torch.rand(60, 4, generator=generator).round(decimals=1)
    truth, given = torch.rand(60, 4, generator=generator) < chances, chances >= 0.6
    outcomes, every = Outcomes("abcd", chances, given, truth), torch.ones(4, dtype=torch.bool)
    scores = outcomes.by_class(every)
    found = [outcomes.f1(), outcomes.mean_f1(every), scores.mean_average_precision]
    assert [each.accuracy for each in [*found, *scores.precision.values()]] == pytest.approx(
        [
            metrics.f1_score(truth, given, average="micro"),
            metrics.f1_score(truth, given, average="macro"),
            metrics.average_precision_score(truth, chances),
            *metrics.precision_score(truth, given, average=None),
        ]
    )
    related = Outcomes(
        "abcd", *(each.repeat(5, 1) for each in (chances, given, truth)), [*range(60)] * 5
    )
    assert related.f1().low == pytest.approx(outcomes.f1().low)


def test_calibration_and_thresholds_suit_each_class():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4000, 2, generator=generator)
    chances = (logits * torch.tensor([2.0, 0.7]) + torch.tensor([1.0, -2.0])).sigmoid()
    truth = torch.rand(4000, 2, generator=generator) < chances
    assert torch.cat(platt_scaling(logits, truth)).tolist() == pytest.approx(
        [2, 0.7, 1, -2], abs=0.25
    )
    common, rare = best_thresholds(chances).tolist()
    assert rare < 0.35 < common < 0.5
    best, half = (metrics.f1_score(truth[:, 1], chances[:, 1] >= t) for t in (rare, 0.5))
    assert best > half + 0.05


def test_folds_hold_out_every_image_and_keep_groups_whole():
    groups = [number // 2 for number in range(16)]
    splits = folds([*map(label_of, range(16))], groups, seed=0)[:5]
    assert sorted(row for fold in splits for row in fold.held) == [*range(16)]
    assert all({groups[r] for r in f.held}.isdisjoint(groups[r] for r in f.rest) for f in splits)


def test_unlabelled_images_help_and_labels_without_meaning_score_low():
    generator = torch.Generator().manual_seed(0)
    numbers = torch.arange(600) % 8
    features = 0.7 * torch.randn(8, 64, generator=generator)[numbers]
    features += torch.randn(600, 64, generator=generator)
    labels = [*map(label_of, numbers.tolist())]

    def wrong(unlabelled):
        classifier = MULTI_LABEL.learner(spaces_of(features[:8], unlabelled), labels[:8]).fit()
        return np.mean(np.array(classifier.predict(features[400:])) != labels[400:])

    assert wrong(features[8:400]) < 0.7 * wrong(None)
    shuffled = [labels[row] for row in torch.randperm(40, generator=generator)]
    learner = MULTI_LABEL.learner(spaces_of(features), shuffled)
    fitted = MULTI_LABEL.fit_and_estimate(learner, None, None, seed=0, curve=False)
    assert fitted.estimate.accuracy < 0.7
    assert MULTI_LABEL.advise(fitted).action == "label"


@pytest.mark.parametrize(
    "labels", [["x", "none"], ["x", "y", "z"], ["x", "x;y", "x", "x;y"], ["x", "x", "none"]]
)
def test_the_fewest_labels_give_a_model_and_a_report(labels, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(12, 16)).astype(np.float32)
    given = labels + [None] * (12 - len(labels))
    result = fewlabel.fit(vectors, given, tmp_path / "run", multi_label=True)
    assert result.report and result.advice.action != "use"
    assert np.isfinite(fewlabel.load(result.model).predict_proba(vectors)).all()


def test_a_run_is_measured_saved_and_reported(run, images, cli, tmp_path):
    assert run.counts == dict.fromkeys(COLOURS, 12) and run.labelled == 24 and run.unlabelled_used
    assert run.test.accuracy > 0.9 and run.estimate.low < run.estimate.accuracy <= run.estimate.high
    assert run.multi_label.test.mean_average_precision.accuracy > 0.95
    assert fewlabel.load(run.model).thresholds == run.multi_label.thresholds
    page = Path(run.report).read_text()
    assert "F1 score" in page and "<th>threshold</th>" in page and 'id="matrix"' not in page

    out, folders = tmp_path / "out.csv", tmp_path / "sorted"
    assert cli("predict", run.model, images, "--out", out, "--sort-into", folders).status == 0
    answers = saved(out)
    assert sum(answers[f"{n:02}.png"] == label_of(n) for n in range(96)) > 85
    for link in folders.glob("[!_]*/*.png"):
        assert link.parent.name in answers[link.name].split(";")
    assert {folder.name for folder in folders.iterdir()} >= {*COLOURS, "none"}
    unsure = fewlabel.predict(run.model, images / A, min_confidence=1)
    assert unsure.labels == [""]


def test_a_scene_is_mapped_with_each_windows_classes_and_shapes_are_refused(run, images, tmp_path):
    numbers, scene, shapes = (0, 3, 4, 7), tmp_path / "scene.png", tmp_path / "map.geojson"
    Image.fromarray(np.hstack([Image.open(images / f"{n:02}.png") for n in numbers])).save(scene)
    found = fewlabel.predict(run.model, scene, tile=16, map=shapes)
    assert found.labels == [*map(label_of, numbers)]
    assert all(f'"{label}"' in shapes.read_text() for label in found.labels)
    with pytest.raises(InputError, match="what other classes"):
        fewlabel.inspect(scene, labels=shapes, tile=16, multi_label=True)


def test_onnx_gives_the_same_classes(run, tmp_path):
    """With --int8, which is made from the plain file once that has passed its check."""
    assert fewlabel.export(run.model, tmp_path / "model.onnx", int8=True).int8.agreement.low > 0.8
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    thresholds = json.loads(session.get_modelmeta().custom_metadata_map["thresholds"])
    truth = np.array([[name in colours_of(n) for name in COLOURS] for n in range(8)])
    levels = np.where(truth[:, ::-1], 170, 70)[..., None, None]
    pixels = np.random.default_rng(0).normal(levels, 20, (8, 3, 16, 16)).astype(np.float32) / 255
    chances, present = session.run(["probabilities", "present"], {"images": pixels})
    assert thresholds == run.multi_label.thresholds
    assert (present == (chances >= [*thresholds.values()])).all()
    assert (present == truth).mean() > 0.9


def test_max_miss_lowers_one_classes_threshold_and_leaves_the_others(tmp_path):
    random = np.random.default_rng(0)
    truth = random.random((1200, 2)) < 0.3
    vectors = np.hstack([truth, np.zeros((1200, 4))]) * 1.5 + random.normal(size=(1200, 6))
    labels = [[name for name, has in zip("ab", row, strict=True) if has] for row in truth[:200]]
    fewlabel.fit(vectors[:200], labels, tmp_path, multi_label=True, report=False)
    plain, bounded = (
        fewlabel.predict(tmp_path, vectors[200:], max_miss=each) for each in (None, {"a": 0.1})
    )
    before, after = (
        np.array([[name in label.split(";") for name in "ab"] for label in each.labels])
        for each in (plain, bounded)
    )
    has = truth[200:, 0]
    assert after[has, 0].mean() >= 0.9 > before[has, 0].mean()
    assert (after[:, 1] == before[:, 1]).all()
    assert bounded.false_alarms == pytest.approx(after[~has, 0].mean(), abs=0.1)


def test_what_needs_one_class_an_image_refuses(run, images, cli, tmp_path):
    labels, out = f"{run.model}/../labels.csv", ["--out", tmp_path / "out"]
    for words in (
        ["audit", run.model, images],
        ["suggest", run.model, images, "--audit", *out],
        ["distill", run.model, images, *out],
        ["export", run.model, "--format", "timm", *out],
        ["export", run.model, "--format", "transformers", *out],
        ["fit", images, "--labels", labels, "--multi-label", "--class-weights", "balanced", *out],
    ):
        outcome = cli(*words)
        assert outcome.status == 2 and "not for a --multi-label model" in outcome.err
    assert not any(tmp_path.iterdir())
    suggested = cli("suggest", run.model, images, "--labels", labels, "-n", 4, *out, "--json")
    assert min(suggested.json["paths"]) > "23.png" and "Warning" not in suggested.err


def test_the_page_ticks_classes_and_saves_them_together(run, images, tmp_path):
    file = tmp_path / "labels.csv"
    shutil.copy(f"{run.model}/../labels.csv", file)
    file.write_text(f"{file.read_text()}\n29.png,\n30.png,\n31.png,\n")
    with (
        labelling(run.model, images, "--labels", file) as (_, address),
        chromium() as browser,
        watched(browser) as (page, trouble),
    ):

        def saves(key, text):
            page.keyboard.press(key)
            expect(page.locator("#last")).to_contain_text(text, timeout=60_000)
            expect(page.locator("#saved")).to_contain_text("Saved", timeout=60_000)

        page.goto(address)
        ticked = page.locator("#classes [aria-pressed=true] span")
        expect(ticked).to_have_text(["blue", "red"], timeout=60_000)  # the guess
        page.keyboard.press("?")
        evidence = page.locator("#stage img[src*='/evidence']")
        expect(evidence).to_have_js_property("naturalWidth", 16, timeout=60_000)
        shown = page.request.get(evidence.evaluate("image => image.src")).body()
        assert np.array(Image.open(io.BytesIO(shown)))[..., 2].max() < 150  # the image's is 170
        page.keyboard.type("12")
        page.wait_for_timeout(400)  # with no pause, the digits would begin a name
        page.keyboard.type("sky")
        page.keyboard.press("Shift+Enter")
        expect(ticked).to_have_text(["green", "red", "sky"])
        saves("Enter", "29.png")
        saves("-", "30.png")
        assert [saved(file)[f"{n}.png"] for n in (29, 30, 31)] == ["green;red;sky", "none", ""]

        page.click("#to-review")
        for name in (B, D):  # blue, and blue with green
            page.locator(f"[data-section='class blue'] [title='{name}']").dispatch_event("click")
        expect(page.locator("#classes [aria-pressed=mixed] span")).to_have_text(["green"])
        page.keyboard.type("13")
        saves("Enter", "2 images")
        assert [saved(file)[name] for name in (B, D)] == ["red", "green;red"]
        saves("Control+z", "Undone")
        assert [saved(file)[name] for name in (B, D)] == ["blue", "blue;green"]
        assert trouble == []
