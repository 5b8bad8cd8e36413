"""The index that `fit` builds without labels, and the labels' vote on its spaces."""

import json
import signal
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from learners import self_training
from narrow import frozen_by_default
from PIL import Image
from safetensors.torch import load_file

import fewlabel
from fewlabel.classify.retrieval import regression_map, retrieval_map
from fewlabel.classify.space import Space
from fewlabel.data.images.decode import decode_centre
from fewlabel.data.scan import scan
from fewlabel.features.store import FeatureStore
from fewlabel.index.whitening import learn_whitening
from fewlabel.models.bundle import identify, load_bundle, save_bundle
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.models.remixed import remixed
from fewlabel.models.representation import Widths
from fewlabel.recipes.build import random_start
from fewlabel.runtime.hardware import select_hardware

pytestmark = pytest.mark.usefixtures("five_folds")
CPU = {"device": "cpu", "precision": "float32"}
LABELS = {f"{tint}/{number}.png": tint for tint, number in product(range(3), range(4))}


@pytest.fixture(scope="module")
def tints(tmp_path_factory):
    """A faint tint tells the classes apart, under lighting that varies far more."""
    root, random = tmp_path_factory.mktemp("tints"), np.random.default_rng(0)
    for part, tint, number in product(("train", "test"), range(3), range(30)):
        pixels = 128 + 4 * np.eye(3)[tint] + random.normal(0, 4, (16, 16, 3))
        (root / part / str(tint)).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray((pixels * random.uniform(0.6, 1.4)).astype(np.uint8))
        picture.save(root / f"{part}/{tint}/{number}.png")
    save_bundle(random_start("convnet", image_size=16, seed=0), root / "convnet")
    return root


@pytest.fixture(scope="module")
def joined(tints, dinov2):
    """A ViT and a convnet, with no time for a tuning."""
    with frozen_by_default():
        options = {"init": [dinov2, tints / "convnet"], "test": tints / "test", "image_size": 16}
        return fewlabel.fit(tints / "train", LABELS, tints / "run", **options, **CPU), options


@pytest.mark.xdist_group("joined")
def test_two_encoders_are_joined(joined, tints, cli):
    result, options = joined
    encoder = load_bundle(result.model).encoder
    assert len(encoder.members) == 2
    assert result.kept == "learnt" and sum(result.votes) == pytest.approx(1)
    assert result.test.accuracy > result.start.test.accuracy
    words = ["pretrain", tints / "train", "--out", tints / "other"]
    refused = cli(*words, "--init", "a", "--init", "b", "--steps", 3)
    assert refused.status == 2 and "Give one --init" in refused.err
    assert fewlabel.fit(tints / "train", LABELS, tints / "run", **options, **CPU) == result
    with pytest.raises(fewlabel.InputError, match="--init was"):
        fewlabel.fit(
            tints / "train", LABELS, tints / "run", **options | {"init": tints / "convnet"}
        )


@pytest.mark.xdist_group("joined")
def test_stored_members_give_what_the_whole_model_computes(joined, tints):
    run, folder = joined[0].model, tints / "test"
    stored = FeatureStore(select_hardware(**CPU)).read(load_bundle(run), scan(folder))
    whole = fewlabel.embed(run, folder, **CPU)
    assert stored.names == whole.paths
    np.testing.assert_allclose(stored.features, whole.embeddings, atol=2e-3)


@pytest.mark.xdist_group("joined")
def test_a_joined_model_can_be_refitted_and_adapted(joined, tints, tmp_path, narrow):
    options = {"init": joined[0].model, "report": False, **CPU}
    again = fewlabel.fit(tints / "train", LABELS, tmp_path / "again", steps=0, **options)
    assert again.votes == joined[0].votes and again.unlabelled_used == joined[0].unlabelled_used
    before, after = (fewlabel.predict(run.model, tints / "test") for run in (joined[0], again))
    assert before.labels == after.labels
    adapted = fewlabel.fit(tints / "train", LABELS, tmp_path / "tuned", steps=1, **options)
    assert (adapted.steps, len(adapted.votes)) == (1, 4)


@pytest.fixture
def fit(tints, dinov2, tmp_path, narrow, monkeypatch):
    monkeypatch.setenv("FEWLABEL_CACHE", str(tmp_path / "cache"))

    def run(name, labels=LABELS, **options):
        options = {"init": dinov2, "image_size": 16, "report": False, **CPU} | options
        return fewlabel.fit(tints / "train", labels, tmp_path / name, **options)

    return run


def index_weights(run):
    weights = load_file(Path(run.model, "model.safetensors"))
    return {name: each for name, each in weights.items() if name.startswith("encoder.")}


def test_the_default_adapts_a_copy_with_both_methods_and_resumes(
    fit, dinov2, tints, tmp_path, signal_at, capsys
):
    unbroken = fit("unbroken")
    assert "Training msn-nn" in capsys.readouterr().err and unbroken.steps > 20
    fewlabel.cache(clear=True)
    signal_at(7, signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        fit("run")
    signal_at(None)
    torch.testing.assert_close(index_weights(fit("run")), index_weights(unbroken), atol=0, rtol=0)

    model, start = load_bundle(tmp_path / "run"), load_bundle(dinov2).encoder.eval()
    (frozen,), adapted = model.encoder.ensemble.networks, model.encoder.adapted.network
    torch.testing.assert_close(frozen.state_dict(), start.state_dict(), atol=0, rtol=0)
    for own, public in zip(adapted.blocks, start.blocks, strict=True):
        assert not torch.equal(own.mlp.fc1.weight, public.mlp.fc1.weight)
    assert model.plain.encoder is adapted and model.backbone.encoder is frozen
    stored = FeatureStore(select_hardware(**CPU)).read(model, scan(tints / "test"))
    whole = fewlabel.embed(tmp_path / "run", tints / "test", **CPU)
    np.testing.assert_allclose(stored.features, whole.embeddings, atol=2e-3)


def test_adapting_leaves_the_frozen_spaces_as_they_were(fit, tints):
    """So it cannot make the model forget a small fault, or a side."""
    with frozen_by_default():
        frozen = fit("frozen")
    runs = [load_bundle(each.model) for each in (frozen, fit("adapted", set={"max_epochs": 1}))]
    store, images = FeatureStore(select_hardware(**CPU)), scan(tints / "test")
    before, after = (
        store.read(run, images).features.split(run.encoder.voting_widths, dim=1) for run in runs
    )
    assert [own.shape[1] - old.shape[1] for own, old in zip(after, before, strict=True)] == [
        23,
        0,
        23,
    ]
    for own, old in zip(after, before, strict=True):
        assert torch.cosine_similarity(own[:, : old.shape[1]], old).min() > 0.999
        torch.testing.assert_close(own.norm(dim=1), old.norm(dim=1))


def test_the_alarm_ignores_the_adapted_output_which_knows_the_collections_images(fit):
    model = load_bundle(fit("run", steps=1).model)
    features = torch.randn(5, model.encoder.width)
    changed = features.index_fill(1, torch.tensor(model.encoder.adapted_columns), 9.0)
    alarm = model.classifier.alarm
    torch.testing.assert_close(alarm.excess(changed), alarm.excess(features))

    images = torch.randn(2, 3, 16, 16)
    before = model.encoder.eval()(images)
    model.encoder.adapted.network.norm.bias.data += 1
    differs = (model.encoder(images) != before).any(dim=0)
    assert differs.nonzero()[:, 0].tolist() == model.encoder.adapted_columns


def test_a_refit_at_another_size_keeps_the_adapted_encoder(fit):
    first = fit("first", steps=1)
    again = fit("again", init=first.model, steps=0, image_size=12)
    before, after = (load_bundle(run.model).encoder.adapted for run in (first, again))
    torch.testing.assert_close(before.state_dict(), after.state_dict(), atol=0, rtol=0)


def test_the_adapted_copy_sees_a_long_image_in_its_shape_and_size(dinov2, tmp_path, narrow):
    images = np.random.default_rng(0).integers(0, 255, (24, 16, 64, 3), np.uint8)
    labels = [*"abab", *[None] * 20]
    fewlabel.fit(images, labels, tmp_path, init=dinov2, steps=1, report=False, **CPU)
    model = load_bundle(tmp_path)
    assert model.encoder.adapted.spec.shape == (16, 64)
    assert model.plain.image_size == load_bundle(tmp_path / "learnt").image_size == 32


@pytest.mark.parametrize("can_be_had", [True, False])
def test_a_larger_encoder_joins_if_the_budget_allows(
    can_be_had, tints, dinov2, tmp_path, monkeypatch
):
    def fit(name, **options):
        run = fewlabel.fit(
            tints / "train", LABELS, tmp_path / name, steps=0, report=False, **options
        )
        return len(load_bundle(run.model).members)

    monkeypatch.setattr("fewlabel.recipes.settings.DEFAULT_START", str(dinov2))
    monkeypatch.setattr("fewlabel.index.backbones.COMPANION", str(tints / "convnet"))
    larger = str(dinov2) if can_be_had else "no/such-model"
    monkeypatch.setattr("fewlabel.index.backbones.LARGER_ENCODER", larger)
    monkeypatch.setattr("fewlabel.index.planner._MOST_VIEWS", 90)
    monkeypatch.setattr("fewlabel.index.backbones.seconds_per_image", lambda *_: 0.1)
    assert fit("short") == fit("small", budget="9h", image_size=16) == 2
    assert fit("long", budget="9h") == 2 + can_be_had
    # The saved plan holds, whatever the machine's pace is when the labels change.
    fewlabel.cache(clear=True)
    monkeypatch.setattr("fewlabel.index.backbones.seconds_per_image", lambda *_: 100)
    monkeypatch.setitem(LABELS, "0/9.png", "0")
    assert fit("long", budget="9h") == 2 + can_be_had


def test_no_label_enters_the_index(fit):
    others = {name: str(int(name[-5]) % 2) for name in list(LABELS)[:7]}
    first = fit("first", steps=2)
    fewlabel.cache(clear=True)
    second = fit("second", others, steps=2)
    torch.testing.assert_close(index_weights(first), index_weights(second), atol=0, rtol=0)


def test_more_labels_reuse_the_index_with_no_flag(fit, monkeypatch, no_spare_time):
    first = fit("first")
    with monkeypatch.context() as patch:
        patch.setattr("fewlabel.features.store.extract", None)
        patch.setattr("fewlabel.index.extract.learn_whitening", None)
        second = fit("second", LABELS | {"0/9.png": "0"}, budget="5m")
        assert (first.labelled, second.labelled) == (12, 13)
        torch.testing.assert_close(index_weights(first), index_weights(second), atol=0, rtol=0)
        for options in ({"budget": "20m"}, {"seed": 1}, {"augment": "overhead"}):
            with pytest.raises(TypeError, match="not callable"):  # another index is begun
                fit(str(options), **options)


def test_the_saved_counts_give_the_same_model_whatever_the_cache(fit, tmp_path, monkeypatch):
    monkeypatch.setattr("fewlabel.index.extract.chunk_size", lambda *_: 16)
    monkeypatch.setattr("fewlabel.index.extract.FEWEST_IMAGES", 20)
    hurried = fit("hurried", steps=0, budget=1e-3)
    counts = json.loads((file := tmp_path / "hurried" / "run.json").read_text())
    assert (counts["reading"]["image_count"], counts["reading"]["view_count"]) == (24, 24)
    expected = load_file(tmp_path / "hurried" / "model.safetensors")
    expected = {name: each.clone() for name, each in expected.items()}

    fit("thorough", steps=0)  # which leaves all the images in the cache, and another index
    del counts["result"]
    file.write_text(json.dumps(counts))
    assert fit("hurried", steps=0, budget=1e-3) == hurried
    torch.testing.assert_close(load_file(tmp_path / "hurried" / "model.safetensors"), expected)


def test_a_cached_index_leaves_the_adapted_encoder_in_a_new_run(data, dinov2, tmp_path, narrow):
    options = {"init": dinov2, "steps": 1, "report": False}
    runs = [tmp_path / name for name in ("first", "second")]
    for run in runs:
        fewlabel.fit(data / "train", data / "labels.csv", run, **options)
    first, second = (load_file(run / "learnt" / "model.safetensors") for run in runs)
    assert not (runs[1] / "metrics.jsonl").exists()
    torch.testing.assert_close(first, second)


def test_a_cached_index_forgets_a_failure_that_has_passed(tints, monkeypatch):
    def failing(origin, **options):
        if origin.match("0/20.png"):
            raise OSError("The network is down.")
        return decode_centre(origin, **options)

    options = {"init": tints / "convnet", "steps": 0, "report": False, "seed": 7}
    with monkeypatch.context() as patch:
        fewlabel.cache(clear=True)
        patch.setattr("fewlabel.data.images.decode.decode_centre", failing)
        assert len(fewlabel.fit(tints / "train", LABELS, **options).skipped) == 1
    assert fewlabel.fit(tints / "train", LABELS, **options).skipped == []


def test_a_cached_index_follows_a_local_models_preprocessing(tints, tmp_path):
    start = load_bundle(tints / "convnet")
    for mean in (0.5, 0.2):
        changed = start.preprocessing.model_copy(update={"mean": (mean,) * 3})
        save_bundle(replace(start, preprocessing=changed), tmp_path / "start")
        run = fewlabel.fit(tints / "train", LABELS, init=tmp_path / "start", steps=0, report=False)
        assert load_bundle(run.model).preprocessing.mean == (mean,) * 3


def test_a_second_encoder_that_cannot_be_had_is_an_error(data, dinov2, monkeypatch):
    monkeypatch.setattr("fewlabel.recipes.settings.DEFAULT_START", str(dinov2))
    monkeypatch.setattr("fewlabel.index.backbones.COMPANION", "no/such-model")
    with pytest.raises(fewlabel.InputError, match=r"no/such-model.*--init facebook/dinov2-small"):
        fewlabel.fit(data / "train", data / "labels.csv", **CPU)


def test_a_pretrained_default_backbone_keeps_its_companion(tints, dinov2, tmp_path, monkeypatch):
    monkeypatch.setattr("fewlabel.index.backbones.DEFAULT_START", identify(str(dinov2)))
    monkeypatch.setattr("fewlabel.index.backbones.COMPANION", str(tints / "convnet"))
    fewlabel.pretrain(tints / "train", tmp_path, init=dinov2, steps=0, image_size=16)
    result = fewlabel.fit(tints / "train", LABELS, init=tmp_path, steps=0, report=False)
    assert (len(result.votes), result.unlabelled_used) == (4, 78)


def test_a_class_that_shows_in_one_of_many_bands_is_found(dinov2):
    random, classes = np.random.default_rng(0), np.arange(140) % 2
    images = random.normal(1000, 200, (140, 16, 16, 7)) * random.uniform(0.9, 1.1, (140, 1, 1, 1))
    images[..., 4] += 150 * classes[:, None, None]
    images = images.astype(np.uint16)
    labels = [*map(str, classes[:8]), *[None] * 92]
    options = {"init": dinov2, "steps": 0, "report": False}
    run = fewlabel.fit(images[:100], labels, **options, **CPU).model
    found = fewlabel.predict(run, images[100:], **CPU).labels
    assert np.mean(np.array(found) == classes[100:].astype(str)) >= 0.9


@torch.no_grad()
def test_each_member_gets_its_own_normalisation():
    other, pixels = random_start("convnet", image_size=16, seed=0), torch.rand(2, 3, 16, 16)
    own, given = Preprocessing(mean=(0.5, 0.4, 0.3), std=(0.5, 0.6, 0.7)), Preprocessing()
    member = remixed(other.spec, other.encoder.eval(), own, given)[1]
    torch.testing.assert_close(
        member(given.normalise(pixels)), other.encoder(own.normalise(pixels))
    )


def test_whitening_finds_what_views_share_in_any_layer():
    torch.manual_seed(0)
    shared = torch.randn(400, 4)
    plain, view = (
        torch.cat([torch.randn(400, 28), shared + 0.1 * torch.randn(400, 4)], dim=1)
        for _ in range(2)
    )
    found = learn_whitening(plain, Widths([[16, 16]]), view, range(400))
    before = torch.cosine_similarity(plain, view).mean()
    assert torch.cosine_similarity(*map(found.whitened, (plain, view))).mean() > 1.5 * before


@pytest.mark.parametrize("unlabelled", [0, 300])
@pytest.mark.parametrize("useful", [0, 1])
def test_the_labels_give_the_vote_to_the_representation_that_knows(useful, unlabelled):
    torch.manual_seed(0)
    numbers, parts = torch.arange(615) % 3, torch.randn(2, 615, 8)
    parts[useful] += 5 * torch.eye(8)[numbers]
    features, labels = torch.cat([*parts], dim=1), [*map(str, numbers.tolist())]
    learner = self_training(features[:15], labels[:15], features[15:][:unlabelled], widths=[8, 8])
    assert learner.votes()[useful] == 1
    assert np.mean(np.equal(learner.fit().predict(features[315:]), labels[315:])) > 0.97


def test_a_regression_finds_a_faint_direction_but_not_an_images_own_group():
    torch.manual_seed(0)
    classes, rows = torch.arange(200) % 2, torch.randn(200, 40)
    labels, faint = [*map(str, classes.tolist())], rows + 3 * classes[:, None] * torch.eye(40)[0]
    assert regression_map(faint, labels) > 0.95 > 0.75 > retrieval_map(faint, labels)
    assert regression_map(rows[:3], [(), (), ()]) is None  # a fold may hold only `none`
    copies, groups = torch.randn(40, 100).repeat(5, 1), [*range(40)] * 5
    assert regression_map(copies, labels) > 0.95 > 0.7 > regression_map(copies, labels, groups)


def test_the_layout_tells_left_from_right_though_views_are_mirrored(dinov2, tmp_path):
    random, images, sides = np.random.default_rng(0), [], ["left", "right"] * 40
    for side in sides:
        pixels, top = random.integers(90, 110, (16, 16, 3), np.uint8), random.integers(4, 8)
        pixels[top : top + 6, 1:7] = 230
        images.append(pixels if side == "left" else pixels[:, ::-1])
    options = {"init": dinov2, "steps": 0, "image_size": 16, "augment": "overhead", "report": False}
    labels = [*sides[:12], *[None] * 48]
    result = fewlabel.fit(np.stack(images[:60]), labels, tmp_path, **options, **CPU)
    assert result.votes[2] > 0.9
    assert fewlabel.predict(tmp_path, np.stack(images[60:])).labels == sides[60:]


@pytest.mark.parametrize("weights", ["balanced", {"1": 20.0}])
def test_class_weights_favour_a_rare_class_among_unlabelled_images(weights):
    torch.manual_seed(0)
    numbers = torch.cat([torch.arange(10) % 2, (torch.arange(600) % 10 == 0).long()])
    features, labels = torch.randn(610, 4) + 2 * torch.eye(4)[numbers], [*"01"] * 5
    plain, weighted = (
        self_training(features[:10], labels, features[10:], weights=each).fit().predict(features)
        for each in (None, weights)
    )
    assert weighted.count("1") > plain.count("1")


@pytest.mark.xdist_group("joined")
def test_fine_tuning_drops_paths_of_the_first_encoder(joined):
    encoder = load_bundle(joined[0].model).encoder
    encoder.drop_paths(0.3)
    assert encoder.members[0][1].blocks[-1].ls2.drop == 0.3


def test_rows_that_the_index_lacks_get_their_true_neighbours():
    rows = torch.randn(400, 8, generator=torch.Generator().manual_seed(0))
    space = Space.of(rows[:390]).extended(rows[390:]).starting_with([395, 7])
    assert torch.equal(space.rows[:2], rows[[395, 7]])
    vectors = torch.nn.functional.normalize(space.rows - rows[:390].mean(dim=0))
    nearest = (vectors @ vectors[0]).topk(16).indices[1:]
    assert torch.equal(space.neighbours[0], nearest)
    torch.testing.assert_close(vectors[space.neighbours[1]] @ vectors[1], space.similarities[1])


@pytest.mark.parametrize("classes", [200, 201])
def test_many_classes_still_learn_from_unlabelled_images(classes):
    generator = torch.Generator().manual_seed(0)
    numbers = torch.arange(11 * classes) % classes
    centres = torch.randn(classes, 32, generator=generator)
    features = centres[numbers] + 0.6 * torch.randn(len(numbers), 32, generator=generator)
    labels = [f"{number:03}" for number in numbers.tolist()]
    known, pool, new = features.split([classes, 7 * classes, 3 * classes])
    alone, taught = (
        np.mean(
            np.equal(
                self_training(known, labels[:classes], own).fit().predict(new), labels[-len(new) :]
            )
        )
        for own in (None, pool)
    )
    assert taught > alone
