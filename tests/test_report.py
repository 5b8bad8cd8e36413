import re
import shutil
from datetime import date
from pathlib import Path

import pytest
import torch
from learners import self_training

import fewlabel
from fewlabel.classify.estimate import tally
from fewlabel.classify.final import fit_and_estimate
from fewlabel.features.heat import heat_map
from fewlabel.models.architectures import named_spec
from fewlabel.models.classifier import Classifier
from fewlabel.reporting.atlas import grid_places
from fewlabel.reporting.classes import confusion_matrix
from fewlabel.reporting.training import training_curves

pytestmark = pytest.mark.usefixtures("five_folds")


def sections(path):
    return re.findall(r'<section id="(\w+)"', Path(path).read_text())


@pytest.mark.usefixtures("narrow")
def test_a_report_says_what_it_is_about_and_folds_the_training_away(data, dinov2, tmp_path):
    result = fewlabel.fit(data / "train", data / "labels.csv", tmp_path, init=dinov2, steps=3)
    found = [name for name in sections(result.report) if name not in ("mistakes", "doubts")]
    assert [name for name in found if name != "training"] == [
        *("classes", "uncertain", "heat", "matrix", "map", "method", "views")
    ]
    page = Path(result.report).read_text()
    text = re.sub("<.*?>", "", page.partition("</style>")[2])
    for fact in (date.today().isoformat(), str(data / "train"), "local weights", "3 steps of MSN"):
        assert fact in text
    assert "`" not in text and "run.json" not in text
    assert page.index('id="map"') < page.index("<details>") < page.index('id="views"')


def test_a_report_is_written_again_wherever_the_images_are(cli, data, dinov2, tmp_path):
    images, run = shutil.copytree(data / "train", tmp_path / "images"), tmp_path / "run"
    words = ["fit", images, "--labels", data / "labels.csv", "--test", data / "test", "--out", run]
    result = cli(*words, "--init", dinov2, "--steps", 0, "--no-report", "--json").json
    assert result["report"] is None
    page = Path(cli("report", run, "--json").json["out"])
    assert "map" in sections(page) and "Measured on 18 test images" in page.read_text()
    moved = images.rename(tmp_path / "moved")
    assert "--images" in cli("report", run).err and "map" in sections(page)
    assert cli("report", run, "--overwrite").status == 0 and "map" not in sections(page)
    assert cli("report", run, "--images", moved, "--out", page).status == 2
    assert cli("report", run, "--images", moved).status == 0 and "map" in sections(page)
    assert "not a run" in cli("report", moved).err


def test_a_failed_report_costs_no_result(
    report_warning, data, dinov2, tmp_path, monkeypatch, capsys
):
    def fit():
        return fewlabel.fit(data / "train", data / "labels.csv", tmp_path, init=dinov2, steps=0)

    with monkeypatch.context() as patch:
        patch.setattr("fewlabel.reporting.heat_maps.heat_map", None)
        with pytest.raises(TypeError):  # as in every other test
            fit()
        patch.setattr("fewlabel.commands.fit.warn_of_failed_report", report_warning)
        assert fit().report is None and "not its report" in capsys.readouterr().err
    assert "heat" in sections(fit().report)


def test_pretraining_has_a_report(data, tmp_path):
    fewlabel.pretrain(data / "train", tmp_path / "run", init=None, steps=2)
    expected = ["map", "method", "views", "masking"]  # two steps make no curve
    assert sections(fewlabel.report(tmp_path / "run").out) == expected


def test_a_curve_needs_three_points():
    metrics = [{"step": step, "loss": 1 / step} for step in (1, 2, 3)]
    assert [len([*training_curves(metrics[:count])]) for count in (1, 2, 3)] == [0, 0, 1]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_earlier_runs_have_reports(version, tmp_path):
    sample = Path(__file__).parent / "formats" / version
    result = fewlabel.report(sample / "finished", tmp_path / "r.html", images=sample / "images")
    assert "An earlier release" in Path(result.out).read_text()
    assert {"classes", "heat", "map", "views"} <= set(sections(result.out))
    with pytest.raises(fewlabel.InputError, match="unfinished"):
        fewlabel.report(sample / "unfinished", tmp_path / "other.html")


def test_a_wrong_label_is_doubted_and_no_other():
    torch.manual_seed(0)
    labels = [str(number % 3) for number in range(30)]
    features = torch.eye(8)[[*map(int, labels)]] + 0.1 * torch.randn(30, 8)
    labels[4] = "2"
    learner = self_training(features, labels)
    doubts = fit_and_estimate(learner, seed=0).doubts
    assert [doubt[:2] for doubt in doubts] == [(4, "1")]


def test_the_matrix_has_true_classes_as_rows():
    matrix = confusion_matrix(tally(predicted=list("aaabc"), truth=list("abbbb")))
    assert matrix.counts == [[1, 0, 0], [2, 1, 1], [0, 0, 0]]


@pytest.mark.parametrize("architecture", ["vit-mini/8", "convnet", "resnet10t"])
def test_the_heat_is_where_the_evidence_is(architecture):
    torch.manual_seed(0)
    encoder = named_spec(architecture, image_size=128).build().eval()
    images = torch.zeros(2, 3, 128, 128)
    images[0, :, :32, 96:] = 3 * torch.randn(3, 32, 32)
    features = encoder(images).detach()
    towards = features[0] - features[1]
    # A centre far to one side, since a score at its peak has no gradient.
    aside = torch.randn(encoder.width) * towards.norm()
    aside -= towards * (aside @ towards) / (towards @ towards)
    classifier = Classifier(("a", "b"), features[1] + aside, torch.stack([towards, -towards]))
    heat = heat_map(encoder, classifier, images[0], "a")
    quarters = torch.nn.functional.adaptive_avg_pool2d(heat[None], 2).flatten()
    assert quarters.argmax() == 1 and heat.max() == 1


@pytest.mark.parametrize("count", [40, 120])
def test_the_map_keeps_a_kind_together(count):
    torch.manual_seed(0)
    kinds = torch.arange(count) % 4
    places = grid_places(torch.eye(8)[kinds] + 0.05 * torch.randn(count, 8))
    by_place = dict(zip(places, kinds.tolist(), strict=True))
    pairs = [((x, y), other) for x, y in by_place for other in ((x + 1, y), (x, y + 1))]
    beside = [by_place[one] == by_place[other] for one, other in pairs if other in by_place]
    assert len(by_place) == count and sum(beside) > 0.75 * len(beside)
