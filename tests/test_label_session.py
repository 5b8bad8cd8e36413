"""What the labelling page's actions do, which image comes next, and what it says of the labels."""

import csv
import shlex
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import fewlabel
from fewlabel.data.images.scan import scan
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import InputError
from fewlabel.labelling.assessment import why_no_estimate
from fewlabel.labelling.keys import ClassKeys
from fewlabel.labelling.presenter import Presenter
from fewlabel.labelling.session import open_session
from fewlabel.labelling.standing import fit_command
from fewlabel.models.bundle import load_bundle, save_bundle
from fewlabel.models.classifier import Classifier
from fewlabel.options.labelling import LabelOptions

A, B, C, D = (f"down/down0{number}.png" for number in range(4))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def sitting(dinov2, data, path, monkeypatch):
    """A session on a file with this text. The model works only when a test tells it to."""
    monkeypatch.setattr("fewlabel.labelling.suggester.Suggester._guarded", lambda *_: None)

    @contextmanager
    def begin(text=None, *, model=dinov2, **options):
        if text:
            path.write_text(text)
        with open_session(LabelOptions(model, data / "train", path, **options)) as session:
            yield session

    return begin


def catch_up(session):
    while session.suggester.grow():
        pass
    session.suggester.update()


@pytest.fixture(scope="module")
def finished(dinov2, tmp_path_factory):
    bundle, folder = load_bundle(dinov2), tmp_path_factory.mktemp("finished")
    width = bundle.encoder.width
    classifier = Classifier(("cat", "dog"), torch.zeros(width), torch.eye(2, width))
    save_bundle(replace(bundle, classifier=classifier), folder)
    return folder


def column(path, name):
    return {row["path"]: row[name] for row in csv.DictReader(path.read_text().splitlines())}


def state(session):
    session.refresh()
    return Presenter(session).state([])


def queue(session):
    return [item["name"] for item in state(session)["queue"]]


def test_classes_are_renamed_merged_and_removed_and_all_is_undone(sitting, path):
    text = f"path,label,note\n{A},cat,x\n{B},dog,y\n{C},fox,z\n"
    with sitting(text) as session:
        with pytest.raises(InputError, match="merge them"):
            session.rename("cat", "DOG")
        session.rename("cat", "Zebra")
        assert session.classes() == {"Zebra": "1", "dog": "2", "fox": "3"}
        session.merge("fox", "dog")
        session.remove("dog")
        after = path.read_text()
        assert column(path, "label") == {A: "Zebra", B: "", C: ""}
        assert column(path, "previous_label") == {A: None, B: "dog", C: "fox > dog"}
        assert queue(session)[:2] == [B, C] and list(session.classes()) == ["Zebra"]
        for _ in range(3):
            session.undo()
        assert path.read_text() == text.replace("note", "note,previous_label")
        assert session.classes() == {"cat": "1", "dog": "2", "fox": "3"}
        for _ in range(3):
            session.redo()
        assert path.read_text() == after


def test_a_class_goes_with_its_rows_even_if_the_model_has_it(sitting, path, finished):
    with sitting(f"path,label\n{A},cat\n{B},fox\n", model=finished) as session:
        session.answer([C], "dgo")
        session.undo()
        assert list(session.classes()) == ["cat", "dog", "fox"]
        path.write_text("path,label\n")
        assert [each["name"] for each in state(session)["classes"]] == ["dog"]
        session.remove("dog")
        assert not session.classes()
        session.undo()
        assert session.classes() == {"dog": "2"}


def test_a_key_outlasts_the_sitting_and_the_order_of_the_rows(sitting):
    with sitting() as session:
        for name, label in ((A, "zebra"), (B, "mole"), (C, "ant")):
            session.answer([name], label)
        keys = session.classes()
    with sitting(f"path,label\n{C},ant\n{B},mole\n{A},zebra\n") as session:
        assert session.classes() == keys == {"zebra": "1", "mole": "2", "ant": "3"}


@pytest.mark.parametrize(
    "expected",
    [
        {"cat": "1", "2": "2", "dog": "3"},
        {"1": "", "12": "", "5": "", "cat": "2"},
        {"20 km/h": "", "cat": "1", "dog": "3"},
        dict(zip("abcdefghijk", [*"1234567890", ""], strict=True)),
    ],
)
def test_no_key_starts_another_classes_name(expected, path):
    keys = ClassKeys(path)  # where the names that start with a digit come later
    keys.of([name for name in expected if name.isalpha()])
    found = keys.of(expected)
    assert ClassKeys(path.with_name("fresh.csv")).of(expected) == expected
    assert not any(
        key and n != own and n.startswith(key) for own, key in found.items() for n in found
    )


def test_answers_that_a_spreadsheet_saved_over_can_be_put_back(sitting, path):
    with sitting(f"path,label\n{A},cat\n") as session:
        session.answer([B, C], "dog")
        session.rename("dog", "hound")
        path.write_text(f"path,label\n{A},kitten\n")
        assert state(session)["lost"] == 2
        session.restore_lost()
        assert column(path, "label") == {A: "kitten", B: "hound", C: "hound"}
        assert column(path, "group")[C] == f"like {B}" and state(session)["lost"] == 0


def test_undo_says_what_it_spared(sitting, path):
    with sitting(f"path,label\n{A},cat\n{B},cat\n") as session:
        session.rename("cat", "dog")
        path.write_text(f"path,label\n{A},dog\n{B},mine\n")
        session.undo()
        assert column(path, "label") == {A: "cat", B: "mine"}
        assert f"Your edit of {B} in labels.csv is kept" in session.last.text


def test_only_rows_drawn_at_random_are_called_so(sitting, path):
    text = f"path,label,chosen\n{A},cat,suggested\n{D},,suggested\n{C},,\n{B},,random\n"
    with sitting(text, random=True) as session:
        offered = state(session)["queue"][:4]
        assert [item["name"] for item in offered[:3]] == [D, C, B]
        assert ["random" in item["origin"] for item in offered] == [False, False, True, True]
        for item in offered:
            session.answer([item["name"]], "dog")
        assert [*column(path, "chosen").values()] == ["suggested"] * 2 + ["", "random", "random"]
    with sitting(text) as session:
        offered = state(session)["queue"][:4]
        assert [item["blind"] for item in offered] == [False, False, True, False]
        session.answer([offered[3]["name"]], "dog")
        assert column(path, "chosen")[offered[3]["name"]] == "suggested"


@pytest.mark.parametrize("chosen", ["suggested", ""])
def test_a_long_queue_keeps_its_order_and_a_list_of_every_image_does_not(
    chosen, sitting, data, monkeypatch
):
    monkeypatch.setattr("fewlabel.labelling.order._MOST_CHOSEN", 20)
    names = sorted(scan(data / "train"), reverse=True)
    with sitting("path,label,chosen\n" + "".join(f"{n},,{chosen}\n" for n in names)) as session:
        assert (queue(session) == names[:10]) == bool(chosen)


def test_a_sample_for_a_finished_model_leads_to_audit(sitting, finished):
    with sitting(model=finished, random=True) as session:
        session.answer(queue(session)[:1], "cat")
    result = session.result()
    assert result.next_command.startswith("fewlabel audit") and result.estimate is None


def test_the_estimate_is_fits_and_learns_from_the_unlabelled_images(sitting, data, dinov2, path):
    names = [f"{kind}/{kind}{n:02}.png" for kind in ("across", "down") for n in range(3)]
    with sitting("path,label\n" + "".join(f"{n},{n.split('/')[0]}\n" for n in names)) as session:
        catch_up(session)
        assert session.standing().estimate is None and state(session)["queue"][0]["guesses"]
        with patch("fewlabel.labelling.assessment._LEAST_ANSWERS", 6):
            session.answer(["down/down03.png"], "down")
            session.suggester.update()
            standing, judged = session.standing(), session.suggester.assessment.judged
    assert (standing.estimate, judged.unlabelled) == (judged.estimate, 41)
    fewlabel.cache(clear=True)
    assert fewlabel.fit(data / "train", path, init=dinov2, report=False).estimate == judged.estimate
    assert judged.advice.text in standing.advice and "not a random sample" in standing.basis


def test_further_labels_are_not_taken_for_all_of_a_models(sitting, data, dinov2, tmp_path):
    run, first = tmp_path / "run", (data / "labels.csv").read_text()
    fewlabel.fit(data / "train", data / "labels.csv", run, init=dinov2, steps=0, report=False)
    further = "".join(f"{kind}/{kind}09.png,{kind}\n" for kind in ("across", "checks", "down"))
    for text, is_addition in ((f"path,label\n{further}", True), (f"{first}\n{further}", False)):
        with sitting(text, model=run) as session:
            catch_up(session)
            assert ("add their rows" in session.standing().advice) == is_addition
            assert session.guesses_with_own() == is_addition


def test_predictions_stay_the_models_until_the_user_answers(sitting, path):
    text = (
        f"path,label,confidence,unfamiliar\n{D},,0.3,1\n{B},,0.4,0\n{A},cat,0.9,0\n{C},dog,0.8,0\n"
    )
    with sitting(text) as session:
        assert queue(session)[:2] == [D, B] and state(session)["labels"] == 0
        assert list(session.classes()) == ["cat", "dog"]
        session.answer([D], "dog")
        session.answer([A], "dog")
        assert column(path, "confidence") == {D: "", B: "0.4", A: "", C: "0.8"}
        session.undo()
        assert session.file.predicted == {A: "cat", C: "dog"}
    with sitting() as session:
        result = session.result()
    assert (result.counts, result.next_command, result.estimate) == ({"dog": 1}, "", None)


@pytest.mark.parametrize(
    ("counts", "grouped", "reason"),
    [
        ([5, 5], False, "before 30 answers"),
        ([40], False, "two classes"),
        ([24, 24], True, "A group of images is one answer"),
        ([15, 15, 2, 1, 1], False, "3 of the 5 classes"),
        ([20, 15, 1], False, ""),
    ],
)
def test_there_is_no_estimate_while_it_would_mislead(counts, grouped, reason):
    labels = {f"{c}/{n}": str(c) for c, count in enumerate(counts) for n in range(count)}
    found = why_no_estimate(Labelled(dict.fromkeys(labels), labels, labels if grouped else {}))
    assert reason in found and bool(found) == bool(reason)


def test_the_next_command_reads_the_images_as_the_page_did(cli, data, dinov2, tmp_path):
    path = tmp_path / "my labels.csv"
    path.write_text((data / "labels.csv").read_text().replace("path,label", "path,kind"))
    options = LabelOptions(dinov2, data / "train", path, stack="max", label_column="kind")
    words = shlex.split(fit_command(options).replace("NEW_RUN", str(tmp_path / "run")))
    assert cli(*words[1:], "--steps", 0, "--no-report").status == 0
    assert load_bundle(tmp_path / "run").bands.stack == "max"
