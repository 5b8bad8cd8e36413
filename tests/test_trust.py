"""Estimates, audits, error rates and alarms, on embeddings whose truth is known."""

import csv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import fewlabel
from fewlabel.classify import intervals, shares
from fewlabel.classify.advice import advise, headline
from fewlabel.classify.copies import with_copies
from fewlabel.classify.selective import error_bounds, labels_needed, least_confidence
from fewlabel.data.images.bands import PICTURES
from fewlabel.data.images.scan import scan
from fewlabel.data.labels.columns import USUAL_COLUMNS
from fewlabel.data.labels.label_file import LabelFile
from fewlabel.data.labels.labelled import read_class_folders, read_labels
from fewlabel.models.classifier import Answers
from fewlabel.pipeline.copies import with_copies_related
from fewlabel.results import CurvePoint, Estimate, wilson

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


def test_the_estimate_describes_the_collection_and_the_verdict_its_weak_classes(fitted):
    features, truth = parts([1800, 100, 100], seed=1)
    right = np.array(fewlabel.predict(fitted.model, features).labels) == truth
    balanced = np.mean([right[truth == name].mean() for name in NAMES[:3]])
    assert fitted.estimate.low < right.mean() < fitted.estimate.high
    assert fitted.balanced_estimate.low < balanced < fitted.balanced_estimate.high < right.mean()
    recall = fitted.estimated_recall_intervals
    weakest = min(recall, key=lambda name: recall[name].accuracy)
    assert recall["good"].low > 0.8 and weakest in fitted.verdict.partition("In all")[0]
    assert fitted.advice.action == "label" and weakest in fitted.advice.text


def test_repeats_add_no_images_and_weights_take_some_away():
    hits = [1] * 16 + [0] * 4
    weights, none = torch.tensor([3.0, 1.0] * 10), torch.zeros(20, dtype=torch.bool)
    repeated = intervals.estimate(answers(hits, repeats=5), torch.ones(20), none)
    assert vars(repeated) == pytest.approx(vars(wilson(0.8, 20 * intervals.HELD_OUT_WORTH)))
    weighted = intervals.estimate(answers(hits), weights, none)  # Kish's count is 40 ** 2 / 100
    assert vars(weighted) == pytest.approx(vars(wilson(0.8, 16 * intervals.HELD_OUT_WORTH)))
    assert intervals.estimate(answers(hits), weights, ~none).low < weighted.low


def test_a_class_that_cannot_be_held_out_leaves_its_share_in_doubt():
    weights = torch.tensor([1.0] * 100 + [100.0])
    half_known = intervals.estimate(answers([1] * 100), weights, weights < 0)
    assert half_known.low < 0.5 < half_known.accuracy < 0.9 and half_known.high == 1


def test_advice_is_one_step_at_a_time():
    good, weak, counts = Estimate(0.9, 0.6, 1), Estimate(0.2, 0, 0.6), {"a": 9, "b": 9}
    assert headline(good, {"a": good, "b": weak}).startswith("The model finds only 20% of 'b'")
    assert headline(good, {"a": good}) == "About 90 in 100 images get the right class."
    assert "'b': too few" in advise(counts, {"a": good}).text
    both = {"a": good, "b": good}
    assert [advise(counts, both, sampled=n).action for n in (5, 50)] == ["sample", "use"]
    assert advise(counts, both, doubts=2).text.startswith("Check the 2 doubtful labels")
    curves = [[CurvePoint(20, last - 0.1), CurvePoint(40, last)] for last in (0.9, 0.99)]
    assert [advise(counts, both, curve=curve).action for curve in curves] == ["label", "sample"]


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
    assert with_copies(None, features, [*"ab" * 10]) is None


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
    assert 0.02 < np.mean(fewlabel.predict(fitted.model, usual).unfamiliar) < 0.08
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


def test_max_error_answers_some_and_queues_the_rest(cli, fitted, tmp_path):
    features, truth = parts([900, 50, 50], seed=5)
    np.save(batch := tmp_path / "batch.npy", features)
    words = ["predict", fitted.model, batch, "--out", tmp_path / "p.csv", "--probabilities"]
    assert "cannot vouch" in cli(*words, "--max-error", 0.001).err
    assert "For 5%" in cli(*words, "--max-error", 5).err and not (tmp_path / "p.csv").exists()
    result = cli(*words, "--max-error", 0.2, "--json").json
    table, queue = {row["path"]: row for row in rows(tmp_path / "p.csv")}, Path(result["queue"])
    right = [row["label"] == truth[int(name)] for name, row in table.items() if row["label"]]
    assert result["answered"] == pytest.approx(len(right) / 1000) and np.mean(right) > 0.8
    waiting = [table[row["path"]] for row in rows(queue)]
    assert len(waiting) == 1000 - len(right) > 0 and not any(row["label"] for row in waiting)
    assert waiting == sorted(waiting, key=lambda row: float(row["confidence"]))
    assert sum(float(waiting[0][f"p:{n}"]) for n in NAMES[:3]) == pytest.approx(1, abs=1e-3)

    assert "cannot check" in cli("audit", fitted.model, batch, "--labels", tmp_path / "p.csv").err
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
    Image.new("RGB", (24, 24), "magenta").save(stray := tmp_path / "stray.png")
    usual = sorted((data / "test").glob("*/*"))
    fewlabel.predict(run, [stray, *usual], sort_into=tmp_path / "sorted")
    apart = [link.resolve() for link in (tmp_path / "sorted" / "_unfamiliar").iterdir()]
    assert stray in apart and len(apart) < 6
    assert "_unfamiliar" not in read_class_folders(tmp_path / "sorted").counts()
    session = onnxruntime.InferenceSession(fewlabel.export(run, tmp_path / "m.onnx").out)
    size = fewlabel.load(run).image_size
    pictures = np.stack([Image.open(path).resize((size, size)) for path in (stray, *usual)])
    (rings,) = session.run(
        ["unfamiliar"], {"images": np.float32(pictures / 255).transpose(0, 3, 1, 2)}
    )
    assert rings[0] and rings.mean() < 0.5


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_earlier_model_does_what_it_can(version):
    run, images = FORMATS / version / "finished", FORMATS / version / "images"
    result = fewlabel.audit(run, images)
    assert sum(own.share for own in result.shares.values()) == pytest.approx(1)
    assert "no record of its errors" in "".join(result.notes)
    assert (result.drifted is None) == (version == "v1")
    assert fewlabel.audit(run, images, FORMATS / version / "labels.csv").accuracy
    with pytest.raises(fewlabel.InputError, match="earlier release"):
        fewlabel.predict(run, images, max_error=0.2)
