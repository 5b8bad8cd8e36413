"""Labels of one class give a model that answers that class or `anomalous`."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from samples import MARK, draw_marked

import fewlabel
from fewlabel.classify.alarm import alarm_for_one_class, held_out_distances
from fewlabel.models.bundle import load_bundle, save_bundle
from fewlabel.models.vit import VIT_SIZES
from fewlabel.recipes.build import random_start


@pytest.fixture(scope="module")
def normal(tmp_path_factory):
    root = tmp_path_factory.mktemp("normal")
    with patch.dict(VIT_SIZES, mini=(64, 1, 2)):  # one block exports quickly
        save_bundle(random_start("vit-mini/8", image_size=128, seed=0), root / "start")
    draw_marked(root / "train", 36, seed=0, shades=(110, 130))
    centres = draw_marked(root / "test", 30, seed=1, shades=(110, 130))
    labels = {f"good/{path.name}": "good" for path in (root / "train/good").iterdir()}
    options = {"init": root / "start", "image_size": 128}
    result = fewlabel.fit(root / "train", labels, root / "run", test=root / "test", **options)
    return root, result, centres, options


def test_it_catches_marks_that_it_never_saw_and_says_what_it_is(normal):
    root, result, *_ = normal
    assert result.classes == ["good", "anomalous"] and result.estimate is None
    assert result.test.auroc > 0.95 and min(result.recall.values()) >= 0.8
    assert "Every label is 'good'" in " ".join(result.notes) and "caught" in result.verdict
    assert "The most unusual images" in (root / "run/report.html").read_text()


def test_unlabelled_anomalies_change_nothing(normal, tmp_path):
    root, _, _, options = normal
    (tmp_path / "only").mkdir()
    (tmp_path / "only/good").symlink_to(root / "train/good")
    fewlabel.fit(tmp_path / "only", tmp_path / "only", tmp_path / "run", report=False, **options)
    edges = [float(load_bundle(each / "run").classifier.alarm.edge) for each in (root, tmp_path)]
    assert edges[0] == pytest.approx(edges[1], abs=1e-3)


def test_predict_points_at_the_mark_and_sorts_it_as_anomalous(normal, cli, tmp_path):
    root, _, centres, _ = normal
    outputs = ["--heatmaps", tmp_path / "heat", "--sort-into", tmp_path / "sorted"]
    outcome = cli("predict", root / "run", root / "test", *outputs)
    assert outcome.status == 0 and "drifted" not in outcome.err
    assert len([*(tmp_path / "sorted/anomalous").iterdir()]) >= 8
    found = fewlabel.load(root / "run").predict(root / "test", heatmaps=tmp_path / "again")
    assert [score > 0 for score in found.anomaly_scores] == [n != "good" for n in found.labels]
    peaks = dict(zip(found.paths, zip(found.x, found.y, strict=True), strict=True))
    gaps = [np.abs(np.subtract(peaks[name], centre)).max() for name, centre in centres.items()]
    assert np.mean(np.less_equal(gaps, MARK)) >= 0.9


def test_onnx_gives_the_same_scores(normal, tmp_path):
    import onnxruntime

    run, images = normal[0] / "run", normal[0] / "test"
    fewlabel.export(run, tmp_path / "m.onnx")
    ours = fewlabel.predict(run, images, precision="float32")
    squares = [Image.open(images / name).resize((128, 128), Image.BICUBIC) for name in ours.paths]
    pixels = np.float32(squares).transpose(0, 3, 1, 2) / 255
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    score, heat = session.run(["anomaly_score", "heat"], {"images": pixels})
    assert score == pytest.approx(ours.anomaly_scores, abs=0.2) and heat.shape == (30, 8, 16)


@pytest.mark.parametrize(
    "line",
    [
        "distill {run} {images} --out {out}",
        "audit {run} {images}",
        "export {run} --format timm --out {out}",
        "predict {run} {images} --max-miss anomalous=0.1",
    ],
)
def test_what_needs_anomalous_labels_is_refused(line, normal, cli, tmp_path):
    paths = {"run": normal[0] / "run", "images": normal[0] / "test", "out": tmp_path / "out"}
    outcome = cli(*(word.format(**paths) for word in line.split()))
    assert outcome.status == 2 and "only one class" in outcome.err


def test_embeddings_of_one_class_with_a_wrong_label_among_them(tmp_path):
    rows = np.random.default_rng(0).normal(size=(60, 16)).astype(np.float32)
    rows[39:] += 6
    result = fewlabel.fit(rows, ["ok"] * 40 + [None] * 20, tmp_path, report=False)
    assert [doubt.path for doubt in result.doubtful_labels] == ["39"]
    assert fewlabel.predict(tmp_path, rows[40:]).labels == ["anomalous"] * 20


@pytest.mark.parametrize(("count", "repeats"), [(10, 1), (20, 1), (20, 3), (120, 1)])
def test_one_in_twenty_new_images_rings_also_if_the_labels_come_in_groups(count, repeats):
    torch.manual_seed(0)
    rates, spreads = [], torch.arange(1, 101) ** -0.5
    for _ in range(6 if count > 100 else 30):
        groups = torch.arange(count).repeat(repeats)
        known = (torch.randn(count, 100) * spreads)[groups] + 0.01 * torch.randn(len(groups), 100)
        alarm, _ = alarm_for_one_class(known, groups % 25, direct=0)
        rates.append((alarm.excess(torch.randn(200, 100) * spreads) > 0).float().mean())
    assert 0.015 < np.mean(rates) < 0.08


def test_a_held_out_distance_is_what_an_alarm_from_the_others_measures():
    torch.manual_seed(0)
    features, folds = torch.randn(12, 30), torch.arange(12) // 2
    alarm, _ = alarm_for_one_class(features[2:], folds[2:], direct=0)
    expected = alarm.signals(features[:2])[:, 0].exp()
    torch.testing.assert_close(
        held_out_distances(features, folds, folds >= 0)[:2], expected, rtol=1e-4, atol=0
    )
