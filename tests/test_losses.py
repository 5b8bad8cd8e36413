import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fewlabel.losses.msn import msn_loss, target_probabilities
from fewlabel.losses.nnclr import neighbour_loss, similarities
from fewlabel.losses.numerics import unit

MSN, NNCLR = (
    json.loads((Path(__file__).parent / "reference" / f"{name}_loss.json").read_text())
    for name in ("msn", "nnclr")
)


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def assert_matches(ours, reference):
    torch.testing.assert_close(ours, leaf(reference), atol=1e-9, rtol=0)


@pytest.mark.parametrize("case", MSN["cases"], ids=["plain", "sinkhorn"])
def test_msn_matches_the_authors_values(case):
    anchors, targets, prototypes = (leaf(MSN[k]) for k in ("anchors", "targets", "prototypes"))
    probabilities = target_probabilities(
        targets,
        prototypes,
        temperature=MSN["temperature"] * MSN["sharpen"],
        sinkhorn_iterations=MSN["sinkhorn_iterations"] * case["sinkhorn"],
    )
    terms = msn_loss(anchors, probabilities, prototypes, temperature=MSN["temperature"])
    (terms.cross_entropy + terms.me_max).backward()
    assert_matches(probabilities, case["target_probabilities"])
    assert_matches(terms.cross_entropy, case["cross_entropy"])
    assert_matches(terms.me_max, case["me_max"])
    entropy = terms.use["prototypes_used"].log() - terms.use["prototype_information"]
    assert_matches(entropy, case["mean_anchor_entropy"])
    assert_matches(anchors.grad, case["grad_anchors"])
    assert_matches(prototypes.grad, case["grad_prototypes"])
    assert targets.grad is None


def test_nnclr_matches_the_reference_values():
    z1, z2, p1, p2 = (leaf(NNCLR[key]) for key in ("z1", "z2", "p1", "p2"))
    support = unit(leaf(NNCLR["support"]))
    n1, n2 = (similarities(z, support).argmax(dim=1) for z in (z1, z2))
    assert (n1.tolist(), n2.tolist()) == (NNCLR["neighbour_of_z1"], NNCLR["neighbour_of_z2"])
    options = {"temperature": NNCLR["temperature"], "column_term": False}
    loss = neighbour_loss(support[n1], p2, **options) + neighbour_loss(support[n2], p1, **options)
    (loss / 2).backward()
    assert_matches(loss / 2, NNCLR["loss"])
    assert_matches(p1.grad, NNCLR["grad_p1"])
    assert_matches(p2.grad, NNCLR["grad_p2"])


def test_column_term_is_the_cross_entropy_of_the_transpose():
    neighbours, predictions = leaf(NNCLR["z1"]), leaf(NNCLR["p2"])
    logits = F.cosine_similarity(neighbours[:, None], predictions[None], dim=-1) / 0.1
    own = torch.arange(4)
    expected = (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2
    ours = neighbour_loss(neighbours, predictions, temperature=0.1, column_term=True)
    assert_matches(ours, expected.item())


def test_half_precision_and_an_unused_prototype_stay_finite():
    prototypes = torch.tensor([[1.0, 0], [-1, 0]], requires_grad=True)
    anchors = torch.tensor([[1.0, 0]] * 4, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        targets = target_probabilities(
            anchors, prototypes, temperature=0.005, sinkhorn_iterations=3
        )
        terms = msn_loss(anchors, targets, prototypes, temperature=0.005)
    (terms.cross_entropy + terms.me_max).backward()
    assert terms.cross_entropy.dtype == torch.float32
    torch.testing.assert_close(targets, torch.full((4, 2), 0.5))
    assert prototypes.grad.isfinite().all()
