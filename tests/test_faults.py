"""Classes that differ in a small mark: patterns, heat maps and --max-miss."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image
from samples import HEIGHT, MARK, WIDTH, draw_marked

import fewlabel
from fewlabel.classify.instances import class_directions
from fewlabel.classify.misses import bound_misses
from fewlabel.data.images.bands import PICTURES
from fewlabel.data.scan import scan
from fewlabel.index.backbones import load_backbones
from fewlabel.index.patterns import recurring_directions
from fewlabel.models.bundle import load_bundle, save_bundle
from fewlabel.models.classifier import Answers, Classifier
from fewlabel.recipes.build import random_start
from fewlabel.recipes.settings import settings_for


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    root = tmp_path_factory.mktemp("marks")
    save_bundle(random_start("vit-mini/8", image_size=128, seed=0), root / "start")
    draw_marked(root / "train", 72, seed=0)
    names = sorted((root / "train").glob("*/*"), key=lambda path: path.name)[:36]
    labels = {f"{path.parent.name}/{path.name}": path.parent.name for path in names}
    options = {"init": root / "start", "steps": 0, "image_size": 128, "report": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fewlabel.index.planner._MOST_VIEWS", 72)
        result = fewlabel.fit(root / "train", labels, root / "run", **options)
    return root, result, draw_marked(root / "test", 30, seed=1)


def test_the_patterns_find_what_the_pooled_layers_miss(marked):
    root, result, _ = marked
    found = fewlabel.predict(root / "run", root / "test")
    right = np.equal(found.labels, [path.split("/")[0] for path in found.paths])
    assert result.votes[-1] > 0.9 and right.mean() >= 0.9 and result.start.estimate.accuracy < 0.8


def test_a_heat_map_peaks_on_the_mark_in_the_images_own_pixels(marked, cli, tmp_path):
    root, _, centres = marked
    words = ["predict", root / "run", root / "test", "--heatmaps", tmp_path / "heat"]
    assert cli(*words, "--out", tmp_path / "p.csv").status == 0
    rows = {row["path"]: row for row in csv.DictReader((tmp_path / "p.csv").open())}
    assert list(rows["good/001.png"])[3:] == ["unfamiliar", "anomaly_score", "x", "y"]
    peaks = [(int(rows[name]["x"]), int(rows[name]["y"])) for name in centres]
    assert np.mean(np.abs(np.subtract(peaks, [*centres.values()])).max(axis=1) <= MARK) >= 0.9
    assert {Image.open(tmp_path / f"heat/{name}.png").size for name in rows} == {(WIDTH, HEIGHT)}
    assert "--overwrite" in cli(*words).err
    assert "overlaps" in cli(*words[:-1], root / "test" / "heat").err


def test_heat_maps_come_from_the_pass_that_answers(marked, tmp_path, monkeypatch):
    run, images = marked[0] / "run", marked[0] / "test" / "marked"
    plain = fewlabel.predict(run, images)
    monkeypatch.setattr("fewlabel.commands.predict.answer_images", None)
    drawn = fewlabel.predict(run, images, heatmaps=tmp_path)
    assert (drawn.paths, drawn.labels) == (plain.paths, plain.labels)
    assert drawn.confidences == pytest.approx(plain.confidences, abs=0.01)


def test_a_heat_maps_name_stays_inside_its_folder(marked, tmp_path, monkeypatch):
    monkeypatch.chdir(marked[0] / "train")
    paths = ["../test/good/001.png", str(marked[0] / "test/good/002.png")]
    fewlabel.predict(marked[0] / "run", paths, heatmaps=tmp_path / "a" / "heat")
    assert len([*tmp_path.rglob("*.png.png")]) == len([*tmp_path.glob("a/heat/**/*.png.png")]) == 2


def test_onnx_has_the_score_the_heat_and_the_threshold(marked, cli, tmp_path):
    import onnxruntime

    run, images, bound = marked[0] / "run", marked[0] / "test", ["--max-miss", "marked=0.2"]
    outcome = cli("export", run, "--out", tmp_path / "m.onnx", *bound)
    assert outcome.status == 0 and "false alarms" in outcome.err
    ours = fewlabel.predict(run, images, max_miss={"marked": 0.2}, precision="float32")
    squares = [Image.open(images / name).resize((128, 128), Image.BICUBIC) for name in ours.paths]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    pixels = np.float32(squares).transpose(0, 3, 1, 2) / 255
    answer, score, heat = session.run(["answer", "anomaly_score", "heat"], {"images": pixels})
    assert [["good", "marked"][number] for number in answer] == ours.labels
    assert score == pytest.approx(ours.anomaly_scores, abs=0.05) and heat.shape == (30, 8, 16)
    assert [*json.loads(session.get_modelmeta().custom_metadata_map["thresholds"])] == ["marked"]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["marked=0.05"], "it takes 45"),
        (["market=0.2"], "no class"),
        (["marked=20"], "rust=0.05"),
        (["marked"], "rust=0.05"),
        (["marked=0.2", "--min-confidence", 0.5], "one of the two"),
    ],
)
def test_a_bound_that_cannot_be_kept_is_refused(words, phrase, marked, cli):
    outcome = cli("predict", marked[0] / "run", marked[0] / "test", "--max-miss", *words)
    assert outcome.status == 2 and phrase in outcome.err


@pytest.mark.parametrize("repeats", [1, 3])
def test_the_misses_stay_under_their_bound_nine_times_in_ten(repeats):
    """The class's probabilities are uniform below a half, so twice the threshold is missed."""
    torch.manual_seed(0)
    missed, rows = [], torch.arange(60).repeat(repeats)
    for _ in range(400):
        own = (torch.rand(60) / 2)[rows]
        zeros, both = torch.zeros_like(rows), torch.stack([1 - own, own], dim=1)
        held = Answers(1 - own, zeros, zeros + 1, zeros + 1 / 60, rows, rows, both)
        classifier = Classifier(("a", "b"), torch.zeros(2), torch.eye(2), held_out=held)
        missed.append(2 * bound_misses(classifier, "b", 0.1).miss_bound.threshold)
    assert np.mean(np.less_equal(missed, 0.1)) >= 0.9 and np.mean(missed) > 0.04


def test_one_network_that_misses_the_marks_is_not_handed_over(marked, cli, tmp_path):
    root, out = marked[0], ["--out", tmp_path / "out"]
    assert "small patterns" in cli("export", root / "run", "--format", "timm", *out).err
    student = ["--student", root / "start", "--image-size", 16, "--steps", 1]
    assert "was not saved" in cli("distill", root / "run", root / "train", *student, *out).err
    assert not (tmp_path / "out/model.json").exists()


def dotted(path, place):
    """The image with a dash in one patch, at any place but 0."""
    image, left, top = Image.open(path), 12 * (place % 16), 12 * (place % 7)
    if place:
        image.paste((250, 250, 250), (left, top, left + 12, top + 6))
    return image


def test_labels_find_a_fault_that_no_image_of_the_collection_has(marked, tmp_path):
    root, options = marked[0], {"steps": 0, "report": False}
    for number, path in enumerate(sorted((root / "test/good").iterdir())):
        (folder := tmp_path / "labels" / ("good", "marked")[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        dotted(path, number * (number % 2)).save(folder / path.name)
    images, start = root / "train/good", {"init": root / "start", "image_size": 128}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fewlabel.index.planner._MOST_VIEWS", 48)
        result = fewlabel.fit(images, tmp_path / "labels", tmp_path / "run", **start, **options)
    assert load_bundle(tmp_path / "run").spec.ensemble.patterns.from_labels
    assert result.estimate.accuracy > 0.85
    new = [dotted(path, place) for place, path in enumerate(sorted(images.iterdir())[:12], 1)]
    assert fewlabel.predict(tmp_path / "run", new).labels.count("marked") >= 11
    # Its patterns know these labels, so a later run must find its own.
    settings = settings_for(str(tmp_path / "run"), images, stack=None, seed=0)
    assert load_backbones(settings, scan(images), PICTURES).whitened is None


def test_a_classes_direction_owes_nothing_to_an_image_that_is_held_out():
    torch.manual_seed(0)
    patches, has = torch.randn(12, 40, 64), torch.arange(12)[:, None] % 2 == torch.arange(2)
    patches[::2, 7, 0] += 6
    subsets, changed = torch.arange(12)[None] > 0, patches.clone()
    changed[0] = 9 * torch.randn(40, 64)
    directions = class_directions(patches, has, subsets)
    assert directions[0, 0, 0] > 0.6
    torch.testing.assert_close(directions, class_directions(changed, has, subsets))


def test_no_pattern_stands_for_an_image_or_two():
    patches = torch.eye(2)[[0] * 14 + [1] * 2][:, None].repeat(1, 8, 1)
    assert recurring_directions(patches).tolist() == [[1, 0]]


def test_a_rare_fault_has_a_pattern_in_a_large_sample():
    torch.manual_seed(0)
    patches, fault = torch.randn(4096, 8, 64), torch.eye(64)[0]
    patches[::200, 0] += 20 * fault
    assert (recurring_directions(patches) @ fault).max() > 0.95
