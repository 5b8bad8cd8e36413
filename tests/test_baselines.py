"""The baselines' losses, against lightly's or against values worked by hand."""

import math

import pytest
import torch
from lightly import loss as peer
from trainers import batch_for, pixels, trainer_for

from fewlabel.augment.masks import blockwise_mask
from fewlabel.losses import baselines
from fewlabel.losses.msn import msn_loss, target_probabilities
from fewlabel.losses.numerics import unit
from fewlabel.models.vit import patchify


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


def assert_same(ours, theirs, *inputs):
    """The same value, and the same gradient for each input."""
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    gradients = [torch.autograd.grad(loss, inputs, retain_graph=True) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def one_loss(name, *modules, architecture="convnet", **settings):
    """A method, its loss on one batch, that batch, and what the named modules returned."""
    trainer = trainer_for(name, architecture, **settings)
    method, outputs = trainer.method, {module: [] for module in modules}
    for module, seen in outputs.items():
        method.get_submodule(module).register_forward_hook(
            lambda _, __, output, seen=seen: seen.append(output)
        )
    batch = batch_for(trainer)
    return method, method.loss(batch), batch, *outputs.values()


def test_simclr():
    _, ours, _, projections = one_loss("simclr", "projector")
    assert_same(ours.total, peer.NTXentLoss(temperature=0.1)(*projections), *projections)


def test_moco():
    method, ours, _, (queries,), (keys,) = one_loss("moco", "projector", "target_projector")
    theirs = peer.NTXentLoss(temperature=0.2, memory_bank_size=method.queue.entries.shape)
    theirs.memory_bank.bank.copy_(method.queue.entries)
    assert_same(ours.total, theirs(queries, keys), queries)


def test_moco_puts_shuffled_keys_back_in_order():
    method, _, batch, (keys,) = one_loss("moco", "target_projector", architecture="vit-mini/8")
    torch.testing.assert_close(keys, method.projector(method.encoder(pixels(batch.views[1]))))


def test_byol():
    _, ours, _, (p1, p2), (z1, z2) = one_loss("byol", "predictor", "target_projector")
    cost = peer.NegativeCosineSimilarity()
    assert_same(ours.total, 4 + 2 * (cost(p1, z2) + cost(p2, z1)), p1, p2)


def test_swav():
    method, ours, _, (projections,) = one_loss("swav", "projector", **{"swav.small_views": 3})
    scores = (unit(projections) @ unit(method.prototypes).T).split(32)
    theirs = peer.SwaVLoss()(list(scores[:2]), list(scores[2:]))[0]
    assert_same(ours.total, theirs, projections, method.prototypes)


def test_dino_and_its_centre():
    method, ours, batch, student, teacher = one_loss(
        "dino", "head", "target_head", **{"dino.small_views": 3}
    )
    theirs = peer.DINOLoss(output_dim=1024, teacher_temp=0.04)
    for _ in range(2):  # the second time, with the centre that the first left
        expected = theirs(teacher[-1].split(32), student[-1].split(32))
        assert_same(ours.total, expected, student[-1])
        method.centre.update()
        ours = method.loss(batch)


def test_ibot_on_patches():
    hidden = blockwise_mask(torch.tensor([5, 0, 2]), 4, torch.Generator().manual_seed(0))
    student, teacher = leaves((7, 6), (7, 6))
    targets = baselines.centred_targets(teacher, torch.zeros(6), temperature=0.04)
    theirs = peer.IBOTPatchLoss(output_dim=6)(teacher, student, hidden.view(3, 4, 4))
    assert_same(baselines.patch_loss(targets, student / 0.1, hidden).mean(), theirs, student)


def test_ibot_hides_patches_from_the_student_alone():
    method, ours, batch = one_loss("ibot", architecture="vit-mini/4")
    torch.testing.assert_close(ours.total, ours.metrics["class_loss"] + ours.metrics["patch_loss"])
    hide = (torch.arange(16).expand(32, -1) < 4, method.mask_token)  # the top row of patches
    changed = pixels(batch.views[0]).clone()
    changed[:, :, :4] += 1
    tokens = method.encoder.tokens
    assert torch.equal(tokens(changed, hide=hide), tokens(pixels(batch.views[0]), hide=hide))
    assert not torch.equal(tokens(changed), tokens(pixels(batch.views[0])))


def test_blockwise_masks_hide_the_count_in_blocks():
    counts = torch.tensor([0, 1, 40, 98, 196] + [60] * 50)
    hidden = blockwise_mask(counts, 14, torch.Generator().manual_seed(0))
    assert torch.equal(hidden.sum(dim=1), counts)
    grid = hidden[5:].view(-1, 14, 14)
    assert (grid[..., 1:] & grid[..., :-1]).sum() / grid.sum() > 0.7  # 0.28 if scattered


def test_mae_by_hand():
    patches, painted = torch.tensor([[[1.0, 3, 5]]]), torch.tensor([[[0.0, 1, 1]]])
    # Normalised, the patch is (-1, 0, 1).
    for normalise, expected in [(True, (1 + 1 + 0) / 3), (False, (1 + 4 + 16) / 3)]:
        loss = baselines.reconstruction_loss(painted, patches, normalise=normalise)
        assert float(loss) == pytest.approx(expected, abs=1e-5)


def test_mae_scores_each_removed_patch_at_its_own_position():
    method, _, batch = one_loss("mae", architecture="vit-mini/4")
    seen = {}
    method.encoder.patch_embed.register_forward_pre_hook(lambda _, x: seen.update(keep=x[1]))
    method.decoder.register_forward_pre_hook(lambda _, x: seen.update(tokens=x[0]))
    method.paint.register_forward_hook(lambda *call: seen.update(painted=call[2]))
    ours = method.loss(batch).total
    asked = seen["tokens"][:, 5:] - method.mask_token
    removed = (asked[:, :, None] - method.positions).abs().sum(dim=-1).argmin(dim=-1)
    assert (torch.cat([seen["keep"], removed], dim=1).sort().values == torch.arange(16)).all()
    truth = patchify(pixels(batch.views[0]), 4)[torch.arange(32)[:, None], removed]
    expected = baselines.reconstruction_loss(seen["painted"], truth, normalise=True).mean()
    torch.testing.assert_close(ours, expected, atol=1e-6, rtol=0)


def test_pmsn_by_hand():
    # Exponent 1 over two prototypes is the prior (2/3, 1/3); the anchor predicts (1/2, 1/2).
    prototypes, halfway = torch.eye(2), torch.ones(3, 2)
    targets = target_probabilities(
        halfway, prototypes, temperature=0.1, sinkhorn_iterations=3, prior_exponent=1
    )
    torch.testing.assert_close(targets, torch.tensor([[2 / 3, 1 / 3]] * 3))
    terms = msn_loss(halfway, targets, prototypes, temperature=0.1, prior_exponent=1)
    assert float(terms.me_max) == pytest.approx((math.log(3 / 4) + math.log(3 / 2)) / 2, abs=1e-6)
