"""What is particular to MSN and to NNCLR."""

import json

import pytest
import torch
import torch.nn.functional as F
from trainers import batch_for, pixels, trainer_for

import fewlabel
from fewlabel.methods.support import SupportSet


def seeded():
    return torch.Generator().manual_seed(0)


def test_msn_target_is_the_moving_average():
    momenta = {"msn.target_momentum": 0.8, "msn.final_target_momentum": 1.0}
    trainer = trainer_for("msn", "vit-mini/8", frozen_fraction=0.5, **momenta)
    msn = trainer.method
    before = {name: weight.clone() for name, weight in msn.named_parameters()}
    trainer.step(0, 0.5)
    for name in ("encoder.blocks.3.mlp.fc1.weight", "head.0.weight"):
        expected = 0.9 * before[name] + 0.1 * msn.get_parameter(name)
        torch.testing.assert_close(msn.get_parameter(f"target_{name}"), expected, atol=1e-7, rtol=0)
    assert torch.equal(msn.target_encoder.pos_embed, before["encoder.pos_embed"])
    assert not torch.equal(msn.prototypes, before["prototypes"])


def test_msn_masks_the_anchor_and_never_the_target():
    trainer = trainer_for("msn", "vit-mini/4", **{"msn.mask_ratio": 0.7, "msn.focal_views": 3})
    seen = []
    for encoder in (trainer.method.target_encoder, trainer.method.encoder):
        encoder.blocks[0].register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[:2]))
    trainer.step(0, 0.5)
    assert seen == [(32, 1 + 16), (32, 1 + 4), (3 * 32, 1 + 4)]


@pytest.mark.parametrize(
    ("shares", "same"), [("everything", [1, 1]), ("geometry", [0, 1]), ("nothing", [0, 0])]
)
def test_what_an_anchor_shares_with_its_target(shares, same):
    def views_are_equal(**colour):
        trainer = trainer_for("msn", **{"msn.views_share": shares}, **colour)
        return torch.equal(*map(pixels, batch_for(trainer, 3).views))

    assert [views_are_equal(), views_are_equal(**{"augment.crops_only": True})] == same


def test_a_focal_block_is_a_square_of_the_full_view():
    block = {"msn.focal_mode": "block", "msn.focal_views": 2, "msn.random_views": 0}
    trainer, seen = trainer_for("msn", "vit-mini/4", **block), []
    trainer.method.encoder.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    trainer.step(0, 0.5)
    views, keep = seen
    assert views.shape == (64, 3, 16, 16)
    assert (keep - keep[:, :1]).unique(dim=0).tolist() == [[0, 1, 4, 5]]
    assert keep[:, 0].unique().tolist() == [0, 1, 2, 4, 5, 6, 8, 9, 10]


def test_the_support_set_is_first_in_first_out():
    support, vectors = SupportSet(5, 8), torch.eye(8)
    for rows in torch.arange(6).split(3):
        support.push(3 * vectors[rows], labels=rows)
    assert torch.equal(support.entries, vectors[[5, 1, 2, 3, 4]])
    found = support.neighbours(vectors[3:4] + 0.1, seeded())
    assert torch.equal(found.vectors, vectors[3:4]) and found.labels.tolist() == [3]
    assert support.neighbours(vectors[1:6], seeded()).ages.tolist() == [2, 2, 1, 1, 1]


def test_the_ways_to_choose_a_neighbour():
    support, query = SupportSet(4, 4), torch.tensor([[0.8, 0.4, 0.4, 0.2]])
    support.push(torch.eye(4), labels=torch.tensor([0, 0, 1, 1]))
    top = support.neighbours(query.repeat(60, 1), seeded(), top_k=3).vectors.argmax(dim=1)
    assert top.unique().tolist() == [0, 1, 2]
    soft = support.neighbours(query, seeded(), soft_temperature=0.5).vectors
    torch.testing.assert_close(soft, F.normalize((query / 0.5).exp()))
    # Of class 1; unlabelled; and of a class that no entry has.
    oracle = support.neighbours(query.repeat(3, 1), seeded(), classes=torch.tensor([1, -1, 7]))
    assert oracle.vectors.argmax(dim=1).tolist() == [2, 0, 0]


@pytest.mark.parametrize(("kind", "changed"), [("random", 32), ("fresh", 80)])
def test_other_ways_to_keep_the_support_set(kind, changed):
    trainer = trainer_for("nnclr", **{"nnclr.queue_size": 80, "nnclr.support": kind})
    before = trainer.method.support.entries.clone()
    trainer.step(0, 0.5)
    differs = (trainer.method.support.entries != before).any(dim=1)
    assert differs.sum() == changed and differs[32:].any()


def test_anchors_must_find_their_nearest_in_an_index_which_then_follows_them():
    keys = {"msn-nn.support": "index", "msn-nn.top_k": 2, "msn-nn.target_momentum": 0.75}
    trainer = trainer_for("msn-nn", "vit-mini/8", **keys, **{"msn-nn.focal_views": 0})
    method, found = trainer.method, []
    pairs = torch.randn(48, 20, generator=seeded()).repeat_interleave(2, dim=0)
    features = pairs + 0.01 * torch.randn(96, 20, generator=seeded())
    method.start_from(features)
    before, centred = method.entries.clone(), F.normalize(features - features.mean(dim=0))
    torch.testing.assert_close(before @ before.T, centred @ centred.T, atol=1e-4, rtol=0)

    method.head.register_forward_hook(lambda *call: found.append(F.normalize(call[-1].detach())))
    loss, rows = method.loss(batch_for(trainer)).total, torch.arange(32)
    log_p = (found[0] @ before.T / method.settings.temperature).log_softmax(dim=1)
    torch.testing.assert_close(loss, -(log_p[rows, rows] + log_p[rows, rows ^ 1]).mean() / 2)
    method.after_step(0.5)
    torch.testing.assert_close(method.entries[:32], F.normalize(3 * before[:32] + found[0]))
    assert torch.equal(method.entries[32:], before[32:])


def test_nnclr_searches_first_and_then_adds_only_the_first_view():
    trainer = trainer_for("nnclr", **{"nnclr.queue_size": 80})
    nnclr, projections = trainer.method, []
    before = nnclr.support.entries.clone()
    nnclr.projector.register_forward_hook(lambda *call: projections.append(call[2].detach()))
    assert trainer.step(0, 0.5)["neighbour_similarity"] < 0.5  # it would be 1 with itself
    expected = torch.cat([F.normalize(projections[0].float()), before[32:]])
    torch.testing.assert_close(nnclr.support.entries, expected)


@pytest.mark.usefixtures("narrow")
def test_labels_and_monitoring_are_logged_and_only_the_oracle_learns_from_them(data, tmp_path):
    def run(name, positive, **options):
        settings = {"init": None, "method": "nnclr", "image_size": 16, "steps": 20}
        result = fewlabel.pretrain(
            data / "train", tmp_path / name, set={"nnclr.positive": positive}, **settings, **options
        )
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        weights = (tmp_path / name / "model.safetensors").read_bytes()
        return result, [json.loads(line) for line in lines], weights

    _, blind_log, blind = run("blind", "neighbour")
    plain, log, watched = run("watched", "neighbour", labels=data / "train", eval_every=8)
    oracle, oracle_log, guided = run("oracle", "oracle", labels=data / "train")
    assert blind == watched != guided
    assert [row["step"] for row in log if "knn_accuracy" in row] == [8, 16, 20]
    assert "neighbour_same_class" not in blind_log[-1]
    assert 0 < log[-1]["neighbour_same_class"] < oracle_log[-1]["neighbour_same_class"] == 1
    assert (plain.uses_labels, oracle.uses_labels, oracle.learnt.estimate) == (False, True, None)
