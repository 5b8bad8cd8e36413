import re
import shutil
from pathlib import Path

import pytest
import torch
from learners import self_training

import fewlabel
from fewlabel.classify.estimate import tally
from fewlabel.classify.final import fit_and_estimate
from fewlabel.models.architectures import named_spec
from fewlabel.models.classifier import Classifier
from fewlabel.reporting.atlas import grid_places
from fewlabel.reporting.confusions import confusion_matrix
from fewlabel.reporting.heat import heat_map

pytestmark = pytest.mark.usefixtures("five_folds")


def sections(path):
    return re.findall(r'<section id="(\w+)"', Path(path).read_text())


@pytest.mark.parametrize(
    ("method", "recipe", "own", "masks"),
    [
        ("msn", None, ["prototypes"], True),
        ("nnclr", None, ["neighbours"], False),
        (None, None, ["prototypes"], True),
        ("mae", None, [], True),
        ("ibot", None, [], True),
    ],
)
@pytest.mark.usefixtures("narrow")
def test_a_fit_shows_its_method(method, recipe, own, masks, data, dinov2, tmp_path):
    options = {"init": dinov2, "steps": 2, "method": method, "recipe": recipe}
    result = fewlabel.fit(data / "train", data / "labels.csv", tmp_path / "run", **options)
    first = ["classes", "matrix", "heat", "doubts", "uncertain", "map", "training", "views"]
    found = [name for name in sections(result.report) if name != "mistakes"]  # there may be none
    assert found == [*first, *own, "masking"]
    assert ("px, masked" in Path(result.report).read_text()) == masks


def test_a_report_is_written_again_wherever_the_images_are(cli, data, dinov2, tmp_path):
    images, run = shutil.copytree(data / "train", tmp_path / "images"), tmp_path / "run"
    words = ["fit", images, "--labels", data / "labels.csv", "--test", data / "test", "--out", run]
    result = cli(*words, "--init", dinov2, "--steps", 0, "--no-report", "--json").json
    assert result["report"] is None
    page = Path(cli("report", run, "--json").json["out"])
    assert "map" in sections(page) and "measured on 18 test images" in page.read_text()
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
    expected = ["map", "training", "views", "prototypes", "masking"]
    assert sections(fewlabel.report(tmp_path / "run").out) == expected


@pytest.mark.usefixtures("narrow")
def test_neighbours_are_followed_through_training_without_changing_it(data, tmp_path, monkeypatch):
    def weights(name):
        fewlabel.pretrain(data / "train", tmp_path / name, init=None, method="nnclr", steps=8)
        return (tmp_path / name / "model.safetensors").read_bytes()

    followed = weights("followed")
    page = Path(fewlabel.report(tmp_path / "followed").out).read_text()
    captions = re.findall(r"<figcaption>(step \d+|at the end)<", page)
    assert captions == 3 * ["step 0", "step 1", "step 3", "at the end"]
    monkeypatch.setattr("fewlabel.train.loop._SNAPSHOTS_AT", ())
    assert weights("plain") == followed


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
    assert matrix.shares == [[1, 0, 0], [0.5, 0.25, 0.25], [None] * 3]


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
    beside = [
        kind == by_place[x + 1, y] for (x, y), kind in by_place.items() if (x + 1, y) in by_place
    ]
    assert len(by_place) == count and sum(beside) > 0.7 * len(beside)
