"""Estimates, audits, error rates and alarms, on embeddings whose truth is known."""

import csv
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import fewlabel
from fewlabel.classify import intervals, shares
from fewlabel.classify.advice import advise, headline
from fewlabel.classify.estimate import recall_intervals
from fewlabel.classify.selective import error_bounds, labels_needed, least_confidence
from fewlabel.data.columns import CONFIRMED_TOGETHER, USUAL_COLUMNS
from fewlabel.data.images.bands import PICTURES
from fewlabel.data.labels.label_file import LabelFile
from fewlabel.data.labels.labelled import read_class_folders, read_labels
from fewlabel.data.scan import scan
from fewlabel.models.classifier import Answers
from fewlabel.pipeline.copies import conflicting_copies, near_copies, with_copies_related
from fewlabel.results import Estimate, wilson

pytestmark = pytest.mark.usefixtures("five_folds")
FORMATS = Path(__file__).parent / "formats"
NAMES = np.array(["good", "dent", "crack", "rust"])


def parts(counts, seed):
    """Embeddings in a random order, and their classes. Dents and cracks look alike."""
    random = np.random.default_rng(seed)
    numbers = random.permutation(np.repeat(np.arange(len(counts)), counts))
    centres = 8 * np.eye(24)[[0, 1, 1, 2]]
    centres[2, 3] = 1
    return (centres[numbers] + random.normal(size=(len(numbers), 24))).astype("f"), NAMES[numbers]


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def answers(hits, confidence=None, repeats=1):
    hits, row = torch.tensor(hits).long(), torch.arange(len(hits))
    confidence = torch.ones(len(hits)) if confidence is None else confidence
    columns = (confidence, hits, torch.ones_like(hits), torch.ones(len(hits)), row, row)
    return Answers(*(each.repeat(repeats) for each in columns))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """Nine parts in ten are good, but a third of the labels."""
    features, truth = parts([900, 50, 50], seed=0)
    labels = [name if (truth[:row] == name).sum() < 30 else None for row, name in enumerate(truth)]
    return fewlabel.fit(features, labels, tmp_path_factory.mktemp("trust") / "run", report=False)


def test_the_estimate_describes_the_collection_and_the_verdict_its_rare_classes(fitted):
    features, truth = parts([1800, 100, 100], seed=1)
    right = np.array(fewlabel.predict(fitted.model, features).labels) == truth
    balanced = np.mean([right[truth == name].mean() for name in NAMES[:3]])
    assert fitted.estimate.accuracy == pytest.approx(right.mean(), abs=0.02)
    assert 0.7 < fitted.estimate.low < right.mean() < fitted.estimate.high < 1
    assert fitted.balanced_estimate.accuracy == pytest.approx(balanced, abs=0.06)
    assert fitted.balanced_estimate.low < balanced < fitted.balanced_estimate.high < right.mean()
    recall = fitted.estimated_recall_intervals
    weakest, leading = min(recall, key=lambda n: recall[n].accuracy), fitted.verdict.split(".")[0]
    assert recall["good"].accuracy > 0.97 and 0.4 < recall[weakest].accuracy < 0.7
    assert (
        "of the 30 'dent'" in leading and "of the 30 'crack'" in leading and "good" not in leading
    )
    assert weakest in fitted.advice.text


def weights_of(classes, chosen, sizes):
    return intervals.Weights.of(torch.tensor(classes), chosen, torch.tensor(sizes))


def test_repeats_add_no_images_and_weights_take_some_away():
    hits, worth = [1] * 16 + [0] * 4, intervals.HELD_OUT_WORTH
    repeated = intervals.estimate(answers(hits, repeats=5), weights_of([0] * 20, [""] * 20, [999]))
    assert vars(repeated) == pytest.approx(vars(wilson(0.8, 20 * worth)))
    weighted = intervals.estimate(answers(hits), weights_of([0, 1] * 10, [""] * 20, [300, 100]))
    assert vars(weighted) == pytest.approx(vars(wilson(0.8, 16 * worth)))  # Kish's 40 ** 2 / 100


def test_suggested_labels_count_as_hard_until_every_image_has_a_label():
    hits, chosen = answers([1] * 16 + [0] * 4), ["suggested"] * 20
    among_many = intervals.estimate(hits, weights_of([0] * 20, chosen, [10**6]))
    assert among_many.accuracy == pytest.approx(16 / (16 + (1 - 0.4 * 0.8**2) * 4), abs=1e-4)
    every = intervals.estimate(hits, weights_of([0] * 20, chosen, [20]))
    assert vars(every) == pytest.approx(vars(wilson(0.8, 20 * intervals.HELD_OUT_WORTH)))


def test_a_class_that_cannot_be_held_out_leaves_its_share_in_doubt():
    classes, hits = [0] * 100 + [1], answers([1] * 100)
    half_known = intervals.estimate(hits, weights_of(classes, [""] * 101, [500, 500]))
    assert half_known.low < 0.5 < half_known.accuracy < 0.9 and half_known.high == 1
    sampled = intervals.estimate(hits, weights_of(classes, ["random"] * 101, [500, 500]))
    assert sampled.accuracy == pytest.approx(100 / 101)


def test_labels_from_grids_say_little_of_the_other_images():
    easy = [CONFIRMED_TOGETHER] * 100
    alone = intervals.estimate(answers([1] * 100), weights_of([0] * 100, easy, [1000]))
    assert alone.accuracy < 0.8 and alone.low < 0.5
    hits, weights = answers([1] * 110 + [0] * 10), weights_of([0] * 120, easy + [""] * 20, [1000])
    assert intervals.estimate(hits, weights).accuracy == pytest.approx(0.15 + 0.85 / 2)
    assert least_confidence(hits, 0.2) == 0
    assert least_confidence(intervals.outside_grids(hits, weights), 0.2) is None


@pytest.mark.parametrize("singles", ["suggested", "random"])
def test_the_estimate_holds_after_labelling_in_groups(singles, tmp_path):
    """Each of seven classes has one group of its 24 most typical images."""
    random = np.random.default_rng(0)
    truth = np.arange(2400) % 7
    features = (3 * np.eye(16)[truth] + random.normal(size=(2400, 16))).astype("f")
    lines = {row: f"{row},c{truth[row]},,{singles}" for row in range(30)}
    for number in range(7):
        typical = 30 + np.argsort(-features[30:400, number] * (truth[30:400] == number))[:24]
        lines |= {row: f"{row},c{number},like {number},suggested" for row in typical}
    np.save(tmp_path / "e.npy", features[:400])
    (tmp_path / "l.csv").write_text("\n".join(["path,label,group,chosen", *lines.values()]))
    result = fewlabel.fit(tmp_path / "e.npy", tmp_path / "l.csv", tmp_path / "run", report=False)
    given = fewlabel.predict(result.model, features[400:]).labels
    accuracy = np.mean([label == f"c{n}" for label, n in zip(given, truth[400:], strict=True)])
    assert result.estimate.low < accuracy < result.estimate.high < result.estimate.low + 0.3
    assert result.estimate.accuracy == pytest.approx(accuracy, abs=0.08)
    assert len(result.doubtful_labels) <= 3 and len(result.estimated_recall) == 7


@pytest.mark.parametrize(("mark", "doubted"), [("no", ["0"]), ("yes", [])])
def test_a_checked_label_is_not_doubted_again(mark, doubted, tmp_path):
    truth = np.arange(30) % 2
    np.save(tmp_path / "e.npy", 9 * np.eye(4)[truth] + np.random.default_rng(0).random((30, 4)))
    lines = ["path,label,checked", f"0,c1,{mark}", *(f"{n},c{truth[n]}," for n in range(1, 30))]
    (tmp_path / "l.csv").write_text("\n".join(lines))
    result = fewlabel.fit(tmp_path / "e.npy", tmp_path / "l.csv", tmp_path / "run", report=False)
    assert [doubt.path for doubt in result.doubtful_labels] == doubted


def test_the_headline_gives_counts_and_leads_with_rare_classes():
    def said(counts, shares):
        return headline(wilson(0.9, 100), recall_intervals(counts), counts, shares, kind="test")

    counts = [("crack", "crack", 19), ("crack", "good", 1), ("good", "good", 80)]
    assert (
        said(counts, {"crack": 0.5, "good": 0.5}) == "About 90 in 100 images get the right class."
    )
    uneven = {"crack": 0.13, "good": 0.87}
    assert said(counts, uneven).startswith("The model found 19 of the 20 'crack' test images. In")
    few = [("crack", "crack", 2), ("crack", "good", 1), ("good", "good", 80)]
    assert "2 of the 3 'crack' test images, too few to judge" in said(few, uneven)
    assert "crack" not in said(few, {})
    weak = [("crack", "crack", 8), ("crack", "good", 12), ("good", "good", 80)]
    assert said(weak, {}).startswith("The model found 8 of the 20 'crack'")


def test_advice_is_one_step_at_a_time():
    good, weak, counts = Estimate(0.95, 0.6, 1), Estimate(0.48, 0.3, 0.65), {"a": 9, "b": 9}
    both = {"a": good, "b": good}
    assert "'b': there are too few" in advise(counts, {"a": good}).text
    assert advise(counts | {"b": 4}, both).action == "label"
    assert "'b': the model often errs" in advise(counts, both | {"b": weak}, sampled=50).text
    assert [advise(counts, both, sampled=n).action for n in (5, 50)] == ["sample", "use"]
    assert advise(counts, both, doubts=2).text.startswith("Check the 2 doubtful labels")
    assert advise(counts, both, has_unlabelled=False).action == "use"
    assert "Label more" not in advise(counts, {"a": weak}, has_unlabelled=False).text


def test_one_more_mistake_in_a_small_class_does_not_reverse_the_advice():
    for right in (5, 4, 3):
        scores = {"a": wilson(1, 5), "b": wilson(0.8, 5), "c": wilson(right / 5, 5)}
        assert advise(dict.fromkeys("abc", 5), scores).action == "sample"


def test_copies_do_not_flatter_the_estimate():
    """Noise with arbitrary labels, so 50% is the truth."""
    random = np.random.default_rng(0)
    features = random.normal(size=(20, 64)).repeat(3, axis=0) + 0.05 * random.normal(size=(60, 64))
    result = fewlabel.fit(features, np.repeat([*"ab" * 10], 3), report=False)
    assert result.estimate.low < 0.5 < result.estimate.high
    assert result.estimate.high - result.estimate.low > 0.35
    assert result.notes[0].startswith("40 of the labelled images are copies")


def test_tight_classes_are_not_copies():
    torch.manual_seed(0)
    features = torch.eye(32)[[0, 1] * 10] + 0.005 * torch.randn(20, 32)
    assert near_copies(features, [*"ab" * 10]) == {}


def test_a_resized_copy_is_related_to_its_original(tmp_path):
    for number in range(8):
        coarse = np.random.default_rng(number).integers(0, 256, (12, 12, 3), np.uint8)
        image = Image.fromarray(coarse).resize((96, 96), Image.BICUBIC)
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        image.save(tmp_path / "ab"[number % 2] / f"{number}.png")
    image.resize((50, 50)).save(tmp_path / "b" / "small.jpg", quality=60)
    labelled = with_copies_related(read_class_folders(tmp_path), PICTURES)
    groups = dict(zip(labelled.images, labelled.related(labelled.images), strict=True))
    assert groups["b/small.jpg"] == groups["b/7.png"] and len({*groups.values()}) == 8
    assert conflicting_copies(labelled) == []


def test_copies_are_told_by_their_pixels_and_conflicts_are_named(dinov2, tmp_path):
    """The faint images are distinct, though an encoder gives them nearly the same features."""
    random, labels = np.random.default_rng(0), [*"ab" * 6, "a", "b"]
    faint = 128 + random.integers(-6, 7, (8, 32, 32, 1)).repeat(3, axis=3)
    images = np.uint8([*faint, *random.integers(0, 256, (4, 32, 32, 3)), *np.zeros((2, 32, 32, 3))])
    options = {"init": dinov2, "steps": 0, "image_size": 16, "report": False}
    copies, conflict = fewlabel.fit(images, labels, **options).notes
    assert copies.startswith("1 of the labelled images") and "12 is 'a'" in conflict
    assert "13 is 'b'" in conflict


def test_a_label_file_says_how_each_row_was_chosen(data, tmp_path):
    folder, path = data / "train", tmp_path / "labels.csv"
    images = scan(folder)
    old, asked, new, odd = list(images)[:4]
    path.write_text(f"path,label\n{old},a\n")
    LabelFile(path, images, folder, USUAL_COLUMNS).assign([new], "b", chosen="suggested")
    path.write_text(f"{path.read_text()}{asked},, Random\n{odd},a,by eye\n")
    file = LabelFile(path, images, folder, USUAL_COLUMNS)
    file.assign([asked], "b", chosen="suggested")
    assert file.labelled.chosen == {new: "suggested", asked: "random"}
    assert read_labels(path, images, folder) == file.labelled


def test_only_random_rows_are_called_a_random_sample(cli, tmp_path):
    features, truth = parts([60, 40], seed=0)
    np.save(tmp_path / "e.npy", features)
    for how, random in (("random", 40), ("suggested", 0), ("", 0)):
        lines = [f"{row},{truth[row]},{how}" for row in range(40)]
        (tmp_path / "l.csv").write_text("\n".join(["path,label,chosen", *lines]))
        words = ["--labels", tmp_path / "l.csv", "--out", tmp_path / f"run{how}", "--no-report"]
        outcome = cli("fit", tmp_path / "e.npy", *words, "--json")
        assert outcome.json["random_labels"] == random
        assert ("are a random sample" in outcome.err) == bool(random)


@pytest.mark.parametrize("drawn", ["for the audit", "at random"])
def test_a_sample_corrects_a_biased_model(drawn):
    torch.manual_seed(0)
    truth = torch.multinomial(torch.tensor([0.8, 0.15, 0.05]), 2000, replacement=True)
    logits = 3 * torch.eye(3)[truth] + torch.randn(2000, 3) + torch.tensor([0, 1.0, 1.0])
    probabilities, share = (2 * logits).softmax(dim=1), float((truth == 0).double().mean())
    accuracy, held, errors = float((logits.argmax(dim=1) == truth).double().mean()), [], []
    assert probabilities[:, 0].mean() < share - 0.08
    for seed in range(100):
        sampled = torch.zeros(2000, dtype=torch.bool)
        at_random = torch.randperm(2000)[:100]
        for_audit = shares.rows_to_audit(probabilities, 100, seed=seed)
        sampled[at_random if drawn == "at random" else for_audit] = True
        (found, *_), measured = shares.from_sample(probabilities, truth.where(sampled, -1), sampled)
        assert shares.unevenly_drawn(probabilities, sampled) is None
        held.append([found.low < share < found.high, measured.low < accuracy < measured.high])
        errors.append(found.share - share)
    assert sampled.sum() == 100 and np.mean(held, axis=0).min() >= 0.9
    assert np.sqrt(np.mean(np.square(errors))) < 2 / 3 * (share * (1 - share) / 100) ** 0.5


def test_an_audit_from_the_command_line(cli, fitted, tmp_path):
    features, truth = parts([500, 300, 100, 100], seed=2)
    np.save(batch := tmp_path / "batch.npy", features)
    alone = cli("audit", fitted.model, batch, "--json").json
    assert (alone["images"], alone["accuracy"]) == (1000, None) and "--audit" in alone["notes"][-1]
    sample = tmp_path / "sample.csv"
    assert cli("suggest", fitted.model, batch, "--audit", "-n", 100, "--out", sample).status == 0
    assert "no label yet" in cli("audit", fitted.model, batch, "--labels", sample).err
    lines = [f"{row['path']},{truth[int(row['path'])]},{row['chosen']}" for row in rows(sample)]
    sample.write_text("\n".join(["path,label,chosen", *lines]))
    result = cli("audit", fitted.model, batch, "--labels", sample, "--json").json
    for name, own in result["shares"].items():
        assert own["low"] < (truth == name).mean() < own["high"] < own["low"] + 0.25
    assert result["sample"] == 100 and "no class 'rust'" in result["notes"][0]
    sample.write_text(sample.read_text().replace("audit", "suggested"))
    assert fewlabel.audit(fitted.model, batch, sample).accuracy is None


def test_labels_of_unknown_origin_are_a_sample_only_if_they_look_random(fitted):
    features, truth = parts([900, 50, 50], seed=7)
    random = [name if row < 90 else None for row, name in enumerate(truth)]
    assert fewlabel.audit(fitted.model, features, random).sample == 90
    even = [name if (truth[:row] == name).sum() < 30 else None for row, name in enumerate(truth)]
    with pytest.raises(fewlabel.InputError, match="not a random sample"):
        fewlabel.audit(fitted.model, features, even)


def test_an_audit_reaches_the_report_of_its_model_and_no_other(tmp_path):
    features, truth = parts([150, 150], seed=8)
    page = Path(fewlabel.fit(features, [*truth[:20], *[None] * 280], tmp_path).report)
    assert "label a random sample" in page.read_text()
    fewlabel.audit(tmp_path, features, [*[None] * 260, *truth[260:]])
    text = page.read_text()
    assert "Measured on a random sample of 40" in text and 'id="shares"' in text
    assert "label a random sample" not in text
    fewlabel.fit(features, [*truth[:24], *[None] * 276], tmp_path)
    assert "Measured on" not in page.read_text()


def test_an_audit_of_every_image_is_exact(fitted):
    features, truth = parts([30, 15, 5], seed=3)
    result = fewlabel.audit(fitted.model, features, truth)
    right = np.mean(np.array(fewlabel.predict(fitted.model, features).labels) == truth)
    assert [*vars(result.shares["dent"]).values()] == pytest.approx([0.3] * 3)
    assert [*vars(result.accuracy).values()] == pytest.approx([right] * 3)


def test_labels_that_were_learnt_from_are_no_sample(fitted):
    features, truth = parts([900, 50, 50], seed=0)
    labels = [name if (truth[:row] == name).sum() < 30 else None for row, name in enumerate(truth)]
    result = fewlabel.audit(fitted.model, features, labels)
    assert result.accuracy is None and result.notes[0].startswith("90 labels cannot stand")


def test_the_alarm_finds_a_new_class_and_drift(fitted):
    usual, new = parts([900, 50, 50], seed=4)[0], parts([0, 0, 0, 200], seed=4)[0]
    # 5% is meant, and these 1,000 images and the 1,000 that set it leave one point of noise.
    assert 0.03 < np.mean(fewlabel.predict(fitted.model, usual).unfamiliar) < 0.07
    assert np.mean(fewlabel.predict(fitted.model, new).unfamiliar) > 0.95
    assert fewlabel.audit(fitted.model, usual).drifted is False
    assert fewlabel.audit(fitted.model, np.concatenate([usual, new])).drifted is True


def test_an_error_rate_needs_enough_right_answers():
    assert labels_needed(0.05) == 65  # 0.95 ** (0.7 * 65) is just under 0.1
    assert least_confidence(answers([1] * 64, repeats=5), 0.05) is None
    assert least_confidence(answers([1] * 65), 0.05) == 0
    ranked = answers([0] * 20 + [1] * 80, torch.tensor([0.5] * 20 + [0.999] * 80))
    assert least_confidence(ranked, 0.05) == pytest.approx(0.999)
    assert error_bounds(ranked)[0] > 0.2


def test_max_error_answers_some_and_queues_the_rest(cli, tmp_path):
    """The model is wrong for one image in five, so it cannot answer them all."""
    fitted = fewlabel.fit(*parts([100, 100, 100], seed=0), tmp_path / "run", report=False)
    features, truth = parts([334, 333, 333], seed=5)
    assert np.mean(np.array(fewlabel.predict(fitted.model, features).labels) == truth) < 0.82
    np.save(batch := tmp_path / "batch.npy", features)
    words = ["predict", fitted.model, batch, "--out", tmp_path / "p.csv", "--probabilities"]
    assert "cannot vouch" in cli(*words, "--max-error", 0.001).err
    assert "For 5%" in cli(*words, "--max-error", 5).err and not (tmp_path / "p.csv").exists()
    result = cli(*words, "--max-error", 0.1, "--json").json
    table, queue = {row["path"]: row for row in rows(tmp_path / "p.csv")}, Path(result["queue"])
    right = [row["label"] == truth[int(name)] for name, row in table.items() if row["label"]]
    assert result["answered"] == pytest.approx(len(right) / 1000)
    assert np.mean(right) > 0.9 and 0.3 < result["answered"] < 0.7
    waiting = [table[row["path"]] for row in rows(queue)]
    assert len(waiting) == 1000 - len(right) > 0 and not any(row["label"] for row in waiting)
    assert waiting == sorted(waiting, key=lambda row: float(row["confidence"]))
    assert sum(float(waiting[0][f"p:{n}"]) for n in NAMES[:3]) == pytest.approx(1, abs=1e-3)

    assert (
        "only a model's predictions"
        in cli("audit", fitted.model, batch, "--labels", tmp_path / "p.csv").err
    )
    assert cli(*words, "--max-error", 0.2, "--overwrite").status == 0
    queue.write_text(answered := queue.read_text().replace(",,", ",dent,", 1))
    assert "work of yours" in cli(*words, "--max-error", 0.2, "--overwrite").err
    assert queue.read_text() == answered


def test_probabilities_are_in_the_order_of_images_and_classes(fitted):
    model, features = fewlabel.load(fitted.model), parts([9, 9, 9], seed=6)[0]
    probabilities, predictions = model.predict_proba(features), model.predict(features)
    assert [model.classes[n] for n in probabilities.argmax(axis=1)] == predictions.labels
    assert probabilities.max(axis=1) == pytest.approx(predictions.confidences)


def test_the_alarm_reaches_sorting_and_onnx(data, dinov2, tmp_path):
    run = tmp_path / "run"
    fewlabel.fit(data / "train", data / "train", run, init=dinov2, steps=0, report=False)
    noise = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    Image.fromarray(noise).save(stray := tmp_path / "stray.png")
    usual = sorted((data / "test").glob("*/*"))
    fewlabel.predict(run, [stray, *usual], sort_into=tmp_path / "sorted")
    apart = [link.resolve() for link in (tmp_path / "sorted" / "_unfamiliar").iterdir()]
    assert stray in apart and len(apart) < 6
    (tmp_path / "sorted" / ".fewlabel-sorted").unlink()  # as a user does who has checked it
    assert "_unfamiliar" not in read_class_folders(tmp_path / "sorted").counts()
    session = onnxruntime.InferenceSession(fewlabel.export(run, tmp_path / "m.onnx").out)
    size = fewlabel.load(run).image_size
    pictures = np.stack([Image.open(path).resize((size, size)) for path in (stray, *usual)])
    (rings,) = session.run(
        ["unfamiliar"], {"images": np.float32(pictures / 255).transpose(0, 3, 1, 2)}
    )
    assert rings[0] and rings.mean() < 0.5


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_earlier_model_does_what_it_can(version, tmp_path):
    run = shutil.copytree(FORMATS / version / "finished", tmp_path / "run")
    images = FORMATS / version / "images"
    result = fewlabel.audit(run, images)
    assert sum(own.share for own in result.shares.values()) == pytest.approx(1)
    assert "no record of its errors" in "".join(result.notes)
    assert (result.drifted is None) == (version == "v1")
    assert fewlabel.audit(run, images, FORMATS / version / "labels.csv").accuracy
    with pytest.raises(fewlabel.InputError, match="earlier release"):
        fewlabel.predict(run, images, max_error=0.2)
