"""That the report shows the right images, words and commands."""

import html
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from samples import write_classes

import fewlabel
from fewlabel.classify.advice import advise, headline, is_like_guessing
from fewlabel.data.images.bands import Bands
from fewlabel.data.images.preview import Viewer
from fewlabel.data.label_syntax import ONE_CLASS, SEVERAL_CLASSES
from fewlabel.reporting.classes import Confusion, ranked_confusions
from fewlabel.reporting.finding import find_run_images
from fewlabel.reporting.page import letters
from fewlabel.reporting.verdict import comparison, percent
from fewlabel.results import Doubt, Scores, wilson
from fewlabel.storage.evidence import Evidence
from fewlabel.storage.record import read_record

pytestmark = pytest.mark.usefixtures("five_folds")


def section(report, name):
    return re.search(f'<section id="{name}">(.*?)</section>', Path(report).read_text(), re.S)[1]


def pictured(report, name):
    return re.findall(r'<img src="data:[^"]+" alt="([^"]*)"', section(report, name))


def command(report):
    return shlex.split(html.unescape(re.search("<pre>(.*)</pre>", Path(report).read_text())[1]))


def test_a_later_report_finds_each_set_of_images_even_if_they_moved(dinov2, tmp_path, monkeypatch):
    """The labelled images lie outside IMAGES. The test images lie inside, and one is misfiled."""
    monkeypatch.setattr("fewlabel.pipeline.outputs._MOST_DOUBTS", 1)
    monkeypatch.setattr("fewlabel.classify.estimate._DOUBTFUL", 99)
    root = tmp_path / "data"
    for seed, name in enumerate(("images", "images/test", "labelled")):
        write_classes(root / name, count=4, seed=seed)
    (root / "images/test/down/down00.png").rename(root / "images/test/across/misfiled.png")
    sets = {"images": root / "images", "labels": root / "labelled", "test": root / "images/test"}
    result = fewlabel.fit(**sets, out=tmp_path / "run", init=dinov2, steps=0)
    parts = ("mistakes", "heat", "doubts", "uncertain")
    first = {name: pictured(result.report, name) for name in parts}
    assert first["doubts"] == [result.doubtful_labels[0].path]
    assert "1 most doubtful of 12" in section(result.report, "doubts")
    assert all("/images/test/" in name for name in first["mistakes"]) and first["mistakes"]
    assert "rightly given" in (heat := section(result.report, "heat")) and "taken for" in heat
    assert len(first["uncertain"]) == 12 and not any("test" in n for n in first["uncertain"])

    fewlabel.report(tmp_path / "run")
    assert {name: pictured(result.report, name) for name in parts} == first
    moved = root.rename(tmp_path / "moved")
    fewlabel.report(tmp_path / "run", images=moved / "images")
    assert {name: pictured(result.report, name) for name in parts} == first
    assert "test/" not in section(result.report, "map")

    # The same names, and other pictures.
    with pytest.raises(fewlabel.InputError, match="does not hold this run's images"):
        fewlabel.report(tmp_path / "run", images=moved / "labelled")
    shutil.copytree(moved / "labelled", root / "images")
    with pytest.raises(fewlabel.InputError, match="were not found"):
        fewlabel.report(tmp_path / "run")


def test_labelled_images_are_not_uncertain_and_commands_can_be_pasted(
    cli, data, dinov2, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fewlabel.reporting.gallery._LEAST_CERTAIN", 100)
    labels = tmp_path / "Jo's $labels.csv"
    labels.write_text((data / "labels.csv").read_text().replace("label", "the kind", 1))
    options = {"init": dinov2, "steps": 0, "label_column": "the kind"}
    result = fewlabel.fit(data / "train", labels.name, "my run", **options)
    for report in (result.report, fewlabel.report("my run", "again.html").out):
        shown = pictured(report, "uncertain")
        assert len(shown) == 36 and not any(name in labels.read_text() for name in shown)
    places = [str(tmp_path / "my run"), str(data / "train"), "--labels", str(labels)]
    assert result.advice.action == "label"
    assert command(report) == ["fewlabel", "label", *places, "--label-column=the kind"]
    # `suggest` reads the same arguments, and serves no page.
    assert cli("suggest", *command(report)[2:], "--out", "next.csv", "-n", 2).status == 0


def test_without_a_test_the_mistakes_are_of_held_out_labels(data, dinov2, tmp_path):
    labels = dict(row.split(",") for row in (data / "labels.csv").read_text().split()[1:])
    labels["down/down00.png"] = "across"
    report = fewlabel.fit(data / "train", labels, tmp_path, init=dinov2, steps=0).report
    assert set() < set(pictured(report, "mistakes")) <= set(labels)
    totals = re.findall(r'"found"><b>\d+ of (\d+)<', section(report, "classes"))
    assert sum(map(int, totals)) == len(labels)  # each once, however often it was held out
    assert "taken for" in section(report, "heat")


@pytest.mark.parametrize(("right", "answer"), [(90, "Yes."), (74, "The difference"), (50, "No.")])
def test_a_gain_is_claimed_only_beyond_the_interval(right, answer):
    start, learnt = (Scores(32, wilson(each / 100, 100), None) for each in (70, right))
    assert comparison(start, learnt).startswith(answer)


def test_an_earlier_run_checks_the_images_as_far_as_it_can(data, capsys):
    record = read_record(Path(__file__).parent / "formats" / "v1" / "finished")
    assert find_run_images(record, data / "train") and "not exactly" in capsys.readouterr().err
    evidence = Evidence(doubts=[Doubt("cats/1.png", "cat", "dog", 0.9)])
    with pytest.raises(fewlabel.InputError, match="does not hold this run's images"):
        find_run_images(record.model_copy(update={"evidence": evidence}), data / "train")


def test_the_mistake_that_costs_its_class_most_comes_first():
    counts = [("a", "a", 90), ("a", "b", 10), ("none", "a", 4), ("none", "none", 4), ("b", "a", 1)]
    assert ranked_confusions(counts, ONE_CLASS) == [
        *(Confusion("none", "a", 4, 8), Confusion("b", "a", 1, 1), Confusion("a", "b", 10, 100))
    ]
    assert ranked_confusions(counts[:3], SEVERAL_CLASSES)[1] == Confusion("none", "a", 4, 100)


def said(accuracy, recall=None):
    return headline(accuracy, recall or {}, [], {}, kind="test")


def test_nearly_all_is_not_written_as_all():
    shares = (0, 0.004, 0.5, 0.994, 0.996, 0.99999, 1)
    assert [*map(percent, shares)] == ["0%", "<1%", "50%", "99%", "99.6%", "99.9%", "100%"]
    assert "996 in 1,000 " in said(wilson(0.996, 1000))
    assert said(wilson(0.996, 50)).startswith("At least 92 in 100 images probably ")
    assert "93 in 100 " in said(wilson(0.93, 1000))
    assert "that was checked" in said(wilson(1, 20))
    assert [letters(number) for number in (0, 25, 26, 701, 702)] == ["A", "Z", "AA", "ZZ", "AAA"]


@pytest.mark.parametrize(("rare", "at_chance"), [(0.0, True), (0.5, False)])
def test_always_naming_the_common_class_is_called_guessing(rare, at_chance):
    recall = {"good": wilson(1, 950), "faulty": wilson(rare, 50)}
    assert ("guessing" in said(wilson(0.95, 1000), recall)) == at_chance
    advice = advise({"good": 50, "faulty": 5}, recall, is_guessing=is_like_guessing(recall))
    assert advice.text.startswith("Do not use") == at_chance and advice.action == "label"


def test_false_colour_is_explained_as_it_is_drawn():
    assert Viewer(Bands()).explanation() == Viewer(Bands(count=1)).explanation() == ""
    assert "band 7 in grey" in Viewer(Bands(count=13, picked=(7,))).explanation()
    assert (
        "red is band 8, green is band 4" in Viewer(Bands(count=13, picked=(8, 4, 3))).explanation()
    )
    viewer, last_four = Viewer(Bands(count=13)), (np.arange(13) >= 9).reshape(1, 1, 13) * 1.0
    assert "red is the mean of bands 10 to 13" in viewer.explanation()
    assert viewer.picture(last_four).getpixel((0, 0)) == (255, 0, 0)
