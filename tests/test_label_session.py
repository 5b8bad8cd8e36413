"""What the labelling page's actions do, which image comes next, and what it says of the labels."""

import csv
import shlex
import shutil
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image

import fewlabel
from fewlabel.data.images.bands import PICTURES
from fewlabel.data.labels.labelled import Labelled
from fewlabel.data.labels.tables import write_table
from fewlabel.data.scan import scan
from fewlabel.errors import InputError
from fewlabel.features.extract import Features
from fewlabel.index.index import Index
from fewlabel.labelling.assessment import assess, why_no_estimate
from fewlabel.labelling.keys import ClassKeys
from fewlabel.labelling.presenter import GridRequest, Presenter
from fewlabel.labelling.session import open_session
from fewlabel.labelling.standing import fit_command
from fewlabel.models.bundle import Bundle, load_bundle, save_bundle
from fewlabel.models.classifier import Classifier
from fewlabel.models.identity import IdentitySpec
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.options.labelling import LabelOptions, SuggestOptions
from fewlabel.options.learning import DEFAULT_START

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


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """150 images, named for their class. Four are of a rare one."""
    folder = tmp_path_factory.mktemp("many")
    for kind, count in (("cat", 73), ("dog", 73), ("fox", 4)):
        for number in range(count):
            Image.new("L", (4, 4), number).save(folder / f"{kind}{number}.png")
    return folder


@pytest.fixture
def sorting(many, path, monkeypatch):
    """A session on those images with a few labels. Its index has features that tell the classes."""
    monkeypatch.setattr("fewlabel.labelling.suggester.Suggester._guarded", lambda *_: None)
    names, random = sorted(scan(many)), np.random.default_rng(0)
    centres = np.eye(8)[["cdf".index(name[0]) for name in names]]
    rows = torch.tensor(centres + random.normal(0, 0.05, centres.shape)).float()
    model = Bundle(spec := IdentitySpec(width=8), spec.build(), Preprocessing(image_size=1))

    @contextmanager
    def begin(indexed=slice(None)):
        def indexes(images, options, settings, store):
            def read(_, asked, **__):
                return Features([*asked], rows[[names.index(name) for name in asked]])

            store.read = read
            yield Index.of(model, Features(names[indexed], rows[indexed]), store)

        monkeypatch.setattr("fewlabel.labelling.session.growing_indexes", indexes)
        with open_session(LabelOptions(many, path)) as session:
            usual = [n for n in names if not session.is_blind(n) and not n.startswith("fox")]
            for name in () if session.file.labelled else (*usual[:5], *usual[-5:]):
                session.answer(name, name[:3])
            catch_up(session)
            yield session

    return begin


def grid(session, kind="surest", **request):
    found = Presenter(session).grid(GridRequest(kind=kind, **request))
    return found | {part: [item["name"] for item in found[part]] for part in ("items", "blind")}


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
        session.answer(C, "dgo")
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
            session.answer(name, label)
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
def test_no_key_starts_another_classes_name_unless_it_was_there_first(expected, path):
    assert ClassKeys(path.with_name("fresh.csv")).of(expected) == expected
    keys = ClassKeys(path)
    before = dict(keys.of([name for name in expected if name.isalpha()]))
    after = keys.of(expected)
    given = [*filter(None, after.values())]
    assert before.items() <= after.items() and len(given) == len({*given})


def test_answers_that_a_spreadsheet_saved_over_can_be_put_back(sitting, path):
    with sitting(f"path,label\n{A},cat\n") as session:
        session.confirm([B, C], "dog")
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
            session.answer(item["name"], "dog")
        assert [*column(path, "chosen").values()] == ["suggested"] * 2 + ["", "random", "random"]
    with sitting(text) as session:
        offered = state(session)["queue"][:4]
        assert [item["blind"] for item in offered] == [False, False, True, False]
        session.answer(offered[3]["name"], "dog")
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
        session.answer(queue(session)[0], "cat")
    result = session.result()
    assert result.next_command.startswith("fewlabel audit") and result.estimate is None


def test_the_estimate_is_fits_and_learns_from_the_unlabelled_images(sitting, data, dinov2, path):
    names = [f"{kind}/{kind}{n:02}.png" for kind in ("across", "down") for n in range(3)]
    with sitting("path,label\n" + "".join(f"{n},{n.split('/')[0]}\n" for n in names)) as session:
        catch_up(session)
        assert session.standing().estimate is None and state(session)["queue"][0]["guesses"]
        with patch.multiple(
            "fewlabel.labelling.assessment", _LEAST_ANSWERS=6, _LEAST_SINGLE_ANSWERS=6
        ):
            session.confirm(["across/across03.png"], "across")
            with patch("fewlabel.labelling.suggester.assess", wraps=assess) as fit:
                session.suggester.update()
            standing, judged = session.standing(), session.suggester.assessment.judged
    assert [*fit.call_args.args[1].labels] == sorted(session.file.labelled.labels)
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
            assert session.guesses_with_own() == is_addition != session.standing().may_save
    with sitting("path,label\n", model=run) as session:
        catch_up(session)
        assert session.guessed()  # by the run's own classifier


def test_predictions_stay_the_models_until_the_user_answers(sitting, path):
    text = (
        f"path,label,confidence,unfamiliar\n{D},,0.3,1\n{B},,0.4,0\n{A},cat,0.9,0\n{C},dog,0.8,0\n"
    )
    with sitting(text) as session:
        assert queue(session)[:2] == [D, B] and state(session)["labels"] == 0
        assert list(session.classes()) == ["cat", "dog"]
        session.answer(D, "dog")
        session.answer(A, "dog")
        assert column(path, "confidence") == {D: "", B: "0.4", A: "", C: "0.8"}
        session.undo()
        assert session.file.predicted == {A: "cat", C: "dog"}
    with sitting() as session:
        result = session.result()
    assert (result.counts, result.next_command, result.estimate) == ({"dog": 1}, "", None)


@pytest.mark.parametrize(
    ("counts", "grouped", "reason"),
    [
        ([5, 5], "", "before 30 answers"),
        ([40], "", "two classes"),
        ([24, 24], "field ", "Related images are one answer"),
        ([24, 24], "like ", "20 answers outside grids"),
        ([15, 15, 2, 1, 1], "", "3 of the 5 classes"),
        ([20, 15, 1], "", ""),
    ],
)
def test_there_is_no_estimate_while_it_would_mislead(counts, grouped, reason):
    labels = {f"{c}/{n}": str(c) for c, count in enumerate(counts) for n in range(count)}
    groups = {name: grouped + label for name, label in labels.items() if grouped}
    found = why_no_estimate(Labelled(dict.fromkeys(labels), labels, groups))
    assert reason in found and bool(found) == bool(reason)


def test_the_next_command_reads_the_images_as_the_page_did(cli, data, dinov2, tmp_path):
    path = tmp_path / "my labels.csv"
    path.write_text((data / "labels.csv").read_text().replace("path,label", "path,kind"))
    options = LabelOptions(dinov2, data / "train", path, stack="max", label_column="kind")
    words = shlex.split(fit_command(options).replace("NEW_RUN", str(tmp_path / "run")))
    assert cli(*words[1:], "--steps", 0, "--no-report").status == 0
    assert load_bundle(tmp_path / "run").bands.stack == "max"


def test_grids_label_a_collection_beside_a_blind_sample_of_all_of_it(sorting, path):
    with sorting() as session:
        sample, label = [name for name in session.images if session.is_blind(name)], None
        session.answer(fox := grid(session, "unfamiliar")["items"][0], "fox")
        session.suggester.update()
        shown, blind = [], []
        while (found := grid(session, size=20, after=label))["items"]:
            for name in found["blind"]:
                blind.append(name)
                session.answer(name, name[:3])
            label, names = found["label"], [n for n in found["items"] if n not in blind]
            session.confirm(names, label)
            shown += names
        assert session.standing().may_stop and "Label more" not in session.standing().advice
    assert fox.startswith("fox") and len(sample) == 30 and len(blind) >= 4
    assert column(path, "label") == {name: name[:3] for name in session.images}
    assert [name for name, how in column(path, "chosen").items() if how == "random"] == blind
    assert {name for name, group in column(path, "group").items() if group} == {*shown}
    # No grid had an image of the sample while there was another, nor was one blind afterwards.
    assert {*shown[-len(sample) + len(blind) :], *blind} == {*sample}


def test_every_fourth_image_is_blind_wherever_the_page_is_in_its_queue(sorting, path):
    with sorting() as session:
        planned = state(session)["queue"]
        assert [item["blind"] for item in planned] == [at % 4 == 0 for at in range(10)]
        assert all(item["blind"] != bool(item["guesses"]) for item in planned)
        names = [item["name"] for item in planned]
        for at, name in enumerate(names[:6]):
            assert session.queue(4, names[at : at + 3]) == names[at : at + 4]
            session.answer(name, name[:3])
        session.undo()
        session.undo()
        assert queue(session)[0] == names[4] and len({*queue(session)}) == 10
        session.redo()
    assert [n for n, how in column(path, "chosen").items() if how == "random"] == names[:6:4]


def test_what_others_have_picked_over_is_no_random_sample(sorting, many, path):
    names = sorted(scan(many))[::2]
    path.write_text("path,label\n" + "".join(f"{name},{name[:3]}\n" for name in names))
    with sorting() as session:
        assert not any(map(session.is_blind, session.images))


def test_an_exception_gets_its_next_guess_until_that_is_undone(sorting, path):
    with sorting() as session:
        cats = grid(session, label="cat", size=200)["items"]
        assert grid(session, "unsure", label="cat", size=200)["items"] == cats[::-1]
        session.confirm([], "cat", cats[:1])
        assert cats[0] == grid(session, "unsure", label="dog")["items"][0]
        assert cats[0] not in session.similar(cats[1:2], "cat")
        session.answer(cats[0], "fox")
        assert column(path, "group")[cats[0]].startswith("like ")
        session.undo()
        session.undo()
        assert grid(session, label="cat", size=200)["items"] == cats


def test_a_rare_class_is_the_least_familiar_and_one_of_it_finds_the_rest(sorting):
    with sorting() as session:
        foxes = {name for name in session.images if "fox" in name and not session.is_blind(name)}
        odd = grid(session, "unfamiliar", size=len(foxes))["items"]
        assert {*odd} == foxes == {*session.similar(odd[:1], None)[: len(foxes)]}


def test_grids_go_on_beyond_the_index(sorting):
    with sorting(indexed=slice(None, None, 3)) as session:
        offered = {name for names in session.guessed().values() for name in names}
        free = filter(session.order.is_free, session.images)
        assert offered == {name for name in free if not session.is_blind(name)}


def test_a_checked_doubt_stays_checked_and_the_last_word_is_never_stale(sorting, many, path):
    names = [name for name in sorted(scan(many)) if "fox" not in name][::3]
    path.write_text(f"path,label\n{names[0]},dog\n" + "".join(f"{n},{n[:3]}\n" for n in names[1:]))
    with sorting() as session:
        assert [doubt.path for doubt in session.doubts()] == names[:1]
        session.change(names[:1], "dog")
        assert session.last.text.startswith("Kept") and session.result().estimate
    with sorting() as session:
        assert session.suggester.assessment.doubts and not session.doubts()
        session.change(names[:1], "cat")
        assert session.standing().estimate and not session.result().estimate
        assert "not caught up" in session.result().advice and session.result().next_command


def test_the_estimate_holds_copies_out_together(data, tmp_path):
    images = {name: shutil.copy(data / "train" / name, tmp_path) for name in (A, B, C)}
    images[D] = shutil.copy(images[A], tmp_path / "copy.png")
    labelled = Labelled({n: Path(f) for n, f in images.items()}, {A: "a", B: "b", C: "b", D: "a"})
    with patch("fewlabel.labelling.assessment.fit_labels") as fit:
        assess(SimpleNamespace(model=SimpleNamespace(bands=PICTURES)), labelled, seed=0)
    assert len({*fit.call_args.args[1].related([A, D])}) == 1


def test_removing_an_images_only_class_asks_about_it_again(sitting, path):
    with sitting(f"path,label\n{A},cat;dog\n{B},cat\n{C},none\n", multi_label=True) as session:
        session.remove("cat")
        assert column(path, "label") == {A: "dog", B: "", C: "none"} and queue(session)[0] == B


def test_class_folders_open_as_a_copy_that_follows_them(sitting, data, tmp_path):
    images = shutil.copytree(data / "test", tmp_path / "my.images")
    options, copy = LabelOptions(images, labels=images), tmp_path / "my.images-answers.csv"
    with open_session(options) as session:
        assert session.file.labelled.counts() == {"across": 6, "checks": 6, "down": 6}
        session.change([A], "checks")
        assert str(copy) in session.result().next_command
    (images / B).rename(images / "across" / "moved.png")
    with open_session(options) as session:
        labels = session.file.labelled.labels
    assert (labels[A], labels["across/moved.png"], len(labels)) == ("checks", "across", 18)
    with (
        pytest.raises(InputError, match="outside"),
        open_session(LabelOptions(data / "train", labels=images)),
    ):
        pass
    copy.write_text(mine := f"path,label\n{A},mine\n")
    with pytest.raises(InputError, match="in the way"), open_session(options):
        pass
    assert copy.read_text() == mine


def test_a_workbook_opens_as_a_copy_with_its_blank_rows(sitting, data, tmp_path):
    book, header = tmp_path / "next.xlsx", ("path", "label", "chosen")
    write_table(book, header, [(A, "=cat", "suggested"), (C, "", "audit"), (B, "dog", "")])
    before, options = book.read_bytes(), LabelOptions(data / "train", book)
    with open_session(options) as session:
        assert queue(session)[0] == C and session.is_blind(C)
        session.answer(C, "dog")
        session.change([A], "dog")
    assert book.read_bytes() == before
    write_table(book, header, [(A, "=cat", "suggested"), (C, "", "audit"), (B, "fox", "")])
    with open_session(options) as session:
        assert session.file.labelled.labels == {A: "dog", B: "fox", C: "dog"}
        assert session.file.labelled.chosen == {A: "suggested", C: "audit"}


def test_the_model_may_be_left_out(data, dinov2, path, cli):
    images = data / "train"
    for kind, table in ((LabelOptions, "labels"), (SuggestOptions, "out")):
        for model, options in (
            (DEFAULT_START, kind(images, path)),
            (DEFAULT_START, kind(images, **{table: path})),
            (DEFAULT_START, kind(images=images, **{table: path})),
            (str(dinov2), kind(dinov2, images, path)),
        ):
            assert (options.model, options.images, vars(options)[table]) == (model, images, path)
    assert len(cli("suggest", images, "--random", "--out", path, "--json").json["paths"]) == 48
    assert "IMAGES is missing" in cli("label", "--labels", path).err
    assert "Give its run" in cli("suggest", images, "--audit", "--out", path, "--overwrite").err


def test_the_page_waits_for_no_model_and_its_end_for_no_fit(data, path, monkeypatch):
    """The default encoders are not there to be loaded, and the label step never ends."""
    shutil.copy(data / "labels.csv", path)
    may_load, is_fitting = threading.Event(), threading.Event()

    def indexes(images, options, settings, store):
        may_load.wait()
        model = Bundle(spec := IdentitySpec(width=4), spec.build(), Preprocessing(image_size=1))
        yield Index.of(model, Features([*images], torch.rand(len(images), 4)), store)

    def fit_for_a_minute(*_, **__):
        while time.monotonic() < began + 60:
            is_fitting.set()
            torch.ones(1).sum()

    monkeypatch.setattr("fewlabel.labelling.session.growing_indexes", indexes)
    monkeypatch.setattr("fewlabel.labelling.assessment.fit_labels", fit_for_a_minute)
    began = time.monotonic()
    with open_session(LabelOptions(data / "train", path)) as session:
        try:
            assert queue(session) and "starting" in state(session)["progress"]
        finally:
            may_load.set()
        assert is_fitting.wait(30)
    assert time.monotonic() < began + 30 and session.suggester.problem is None
