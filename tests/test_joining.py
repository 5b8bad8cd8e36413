"""The default `fit`: several layers of several encoders, heads on them, and the labels' vote."""

import json
import signal
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import fewlabel
from fewlabel.classify.self_training import SelfTraining
from fewlabel.data.images.scan import scan
from fewlabel.features.store import FeatureStore
from fewlabel.index.whitening import learn_whitening
from fewlabel.models.bundle import load_bundle, save_bundle
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.models.remixed import remixed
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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fewlabel.pipeline.joining_planner.spare_for_tuning", lambda *_: None)
        options = {"init": [dinov2, tints / "convnet"], "test": tints / "test", "image_size": 16}
        return fewlabel.fit(tints / "train", LABELS, tints / "run", **options, **CPU), options


@pytest.mark.xdist_group("joined")
def test_two_encoders_are_joined_with_both_heads(joined, tints, cli):
    result, options = joined
    encoder = load_bundle(result.model).encoder
    assert len(encoder.members) == 2 and list(encoder.representation.heads) == ["nnclr", "msn"]
    assert result.kept == "learnt" and sum(result.votes) == pytest.approx(1)
    assert result.test.accuracy > result.start.test.accuracy
    words = ["fit", tints / "train", "--labels", tints / "labels.csv", "--out", tints / "other"]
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
def test_a_joined_model_can_be_refitted_tuned_and_exported(joined, tints, tmp_path, narrow):
    run, options = joined[0].model, {"init": joined[0].model, "report": False, **CPU}
    again = fewlabel.fit(tints / "train", LABELS, tmp_path / "again", steps=0, **options)
    assert again.votes == joined[0].votes and again.unlabelled_used == joined[0].unlabelled_used
    assert not fewlabel.fit(tints / "train", LABELS, tmp_path / "tuned", steps=1, **options).votes
    for format in ("timm", "transformers"):
        exported = fewlabel.export(run, tmp_path / format, format=format)
        assert f"{exported.agreement:.1%}" in exported.notes[-1]
    whole = load_bundle(run)
    store, images = FeatureStore(select_hardware(**CPU)), scan(tints / "test")
    answers = [b.classifier.predict(store.read(b, images).features) for b in (whole, whole.plain)]
    assert np.mean(np.equal(*answers)) == pytest.approx(exported.agreement, abs=0.25)


def test_spare_time_tunes_a_copy_that_joins_and_every_stage_resumes(
    data, dinov2, tmp_path, narrow, signal_at
):
    def fit():
        options = {"init": dinov2, "image_size": 16, "augment": "photo", "report": False}
        return fewlabel.fit(data / "train", data / "labels.csv", tmp_path, **options, **CPU)

    for step, stage in ((25, tmp_path / "learnt" / "tuned"), (7, tmp_path)):
        signal_at(step, signal.SIGTERM)  # of the tuning, and then of the first head
        with pytest.raises(KeyboardInterrupt):
            fit()
        assert (stage / "checkpoint.safetensors").exists()
    signal_at(None)
    assert len(fit().votes) == 3
    weights = load_file(tmp_path / "model.safetensors")
    frozen, tuned = (weights[f"encoder.encoders.{n}.blocks.1.mlp.fc1.weight"] for n in (0, 1))
    assert torch.equal(frozen, load_bundle(dinov2).encoder.blocks[1].mlp.fc1.weight)
    assert not torch.equal(frozen, tuned)


def test_the_default_start_goes_on_without_its_companion(data, dinov2, monkeypatch, capsys):
    monkeypatch.setattr("fewlabel.recipes.settings.DEFAULT_START", str(dinov2))
    monkeypatch.setattr("fewlabel.recipes.settings.COMPANION", "no/such-model")
    result = fewlabel.fit(data / "train", data / "labels.csv", recipe="msn-head", steps=1, **CPU)
    assert "Going on without no/such-model" in capsys.readouterr().err
    description = json.loads(Path(result.model, "model.json").read_text())
    assert list(description["encoder"]["representation"]["heads"]) == ["msn"]


def test_a_class_that_shows_in_one_of_many_bands_is_found(dinov2):
    random, classes = np.random.default_rng(0), np.arange(140) % 2
    images = random.normal(1000, 200, (140, 16, 16, 7)) * random.uniform(0.9, 1.1, (140, 1, 1, 1))
    images[..., 4] += 150 * classes[:, None, None]
    images = images.astype(np.uint16)
    labels = [*map(str, classes[:8]), *[None] * 92]
    options = {"init": dinov2, "recipe": "nnclr-head", "steps": 2, "report": False}
    run = fewlabel.fit(images[:100], labels, **options, **CPU).model
    found = fewlabel.predict(run, images[100:], **CPU).labels
    assert np.mean(np.array(found) == classes[100:].astype(str)) >= 0.9


@torch.no_grad()
def test_each_member_gets_its_own_normalisation():
    other, pixels = random_start("convnet", image_size=16, seed=0), torch.rand(2, 3, 16, 16)
    own, given = Preprocessing(mean=(0.5, 0.4, 0.3), std=(0.5, 0.6, 0.7)), Preprocessing()
    member = remixed(other.spec, other.encoder.eval(), own, given)[1]
    torch.testing.assert_close(
        member.pooled(given.normalise(pixels)), other.encoder.pooled(own.normalise(pixels))
    )


def test_whitening_finds_what_views_share_in_any_layer():
    torch.manual_seed(0)
    shared = torch.randn(400, 4)
    plain, view = (
        torch.cat([torch.randn(400, 28), shared + 0.1 * torch.randn(400, 4)], dim=1)
        for _ in range(2)
    )
    found = learn_whitening(plain, [[16, 16]], view[None])
    before = torch.cosine_similarity(plain, view).mean()
    assert torch.cosine_similarity(*map(found.whitened, (plain, view))).mean() > 1.5 * before


@pytest.mark.parametrize("unlabelled", [0, 300])
@pytest.mark.parametrize("useful", [0, 1])
def test_the_labels_give_the_vote_to_the_representation_that_knows(useful, unlabelled):
    torch.manual_seed(0)
    numbers, parts = torch.arange(615) % 3, torch.randn(2, 615, 8)
    parts[useful] += 5 * torch.eye(8)[numbers]
    features, labels = torch.cat([*parts], dim=1), [*map(str, numbers.tolist())]
    learner = SelfTraining(features[:15], labels[:15], features[15:][:unlabelled], widths=[8, 8])
    assert learner.votes()[useful] == 1
    assert np.mean(np.equal(learner.fit().predict(features[315:]), labels[315:])) > 0.97


@pytest.mark.parametrize("weights", ["balanced", {"1": 20.0}])
def test_class_weights_favour_a_rare_class_among_unlabelled_images(weights):
    torch.manual_seed(0)
    numbers = torch.cat([torch.arange(10) % 2, (torch.arange(600) % 10 == 0).long()])
    features, labels = torch.randn(610, 4) + 2 * torch.eye(4)[numbers], [*"01"] * 5
    plain, weighted = (
        SelfTraining(features[:10], labels, features[10:], weights=each).fit().predict(features)
        for each in (None, weights)
    )
    assert weighted.count("1") > plain.count("1")


@pytest.mark.xdist_group("joined")
def test_fine_tuning_drops_paths_of_the_first_encoder(joined):
    encoder = load_bundle(joined[0].model).encoder
    encoder.drop_paths(0.3)
    assert encoder.members[0][1].blocks[-1].ls2.drop == 0.3
