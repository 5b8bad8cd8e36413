"""Our MSN and NNCLR beside lightly's parts, from the same weights and on the same views.

python benchmarks/parity.py DATA [--steps N] [--seeds N ...]

DATA holds train/ and test/ with class folders. Only the pixels, the masks and each step's learning
rate pass from our side to lightly's, which has its own networks, loss, queue and optimiser.
A copy of lightly's side, with its weights nudged by a rounding error, shows how far two runs of the
same code drift apart.
"""

import argparse
import copy
import os
import random
import statistics
from pathlib import Path

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

import numpy as np
import timm
import torch
from common import report
from lightly.loss import MSNLoss, NTXentLoss
from lightly.models import modules, utils
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

from fewlabel.data.images.source import DecodedImages
from fewlabel.recipes.build import build_trainer, random_start
from fewlabel.recipes.recipe import complete_recipe, stated_settings
from fewlabel.runtime.hardware import select_hardware

SETTING = Path(__file__).parent / "studies" / "setting.toml"
TRAIN_IMAGES, TEST_IMAGES, SIDE = 4096, 2000, 32
FIRST_STEPS, NUDGE = 20, 1e-7


def with_weights(theirs: nn.Module, ours: nn.Module) -> nn.Module:
    """lightly has no bias before a batch norm, which would take it away again."""

    def linear(head):
        return [layer for layer in head.modules() if isinstance(layer, nn.Linear)]

    for their, our in zip(linear(theirs), linear(ours), strict=True):
        their.load_state_dict({name: our.state_dict()[name] for name in their.state_dict()})
    return theirs


class LightlyMSN(nn.Module):
    def __init__(self, ours, recipe) -> None:
        super().__init__()
        settings, spec = ours.settings, ours.encoder.spec
        vit = timm.models.VisionTransformer(
            recipe.image_size,
            spec.patch_size,
            num_classes=0,
            embed_dim=spec.width,
            depth=spec.depth,
            num_heads=spec.heads,
            dynamic_img_size=True,
        )
        skip = {"weight_initialization": "skip", "pos_embed_initialization": "skip"}
        self.encoder = modules.MaskedVisionTransformerTIMM(vit, antialias=False, **skip)
        vit.load_state_dict(ours.encoder.state_dict())
        head = modules.heads.MSNProjectionHead(spec.width, settings.head[0], settings.head[-1])
        self.head, self.prototypes = with_weights(head, ours.head), copy.deepcopy(ours.prototypes)
        self.targets = copy.deepcopy(nn.Sequential(self.encoder, self.head)).requires_grad_(False)
        self.learnt, self.momentum, self.criterion = (
            self.targets[0],
            settings.target_momentum,
            MSNLoss(),
        )

    def forward(self, whole, anchor, focal) -> torch.Tensor:
        for leader, follower in zip((self.encoder, self.head), self.targets, strict=True):
            utils.update_momentum(leader, follower, self.momentum)
        keep = nn.functional.pad(anchor[1] + 1, (1, 0))  # lightly counts the class token
        features = torch.cat([self.encoder(anchor[0], idx_keep=keep), self.encoder(*focal)])
        return self.criterion(self.head(features), self.targets(*whole), self.prototypes)


class LightlyNNCLR(nn.Module):
    """lightly has no convnet this small, so its encoder is a copy of ours."""

    def __init__(self, ours, recipe) -> None:
        super().__init__()
        settings, self.encoder = ours.settings, copy.deepcopy(ours.encoder)
        hidden, out = settings.projector[0], settings.projector[-1]
        projector = modules.NNCLRProjectionHead(self.encoder.width, hidden, out)
        predictor = modules.NNCLRPredictionHead(out, settings.predictor_width, out)
        self.projector = with_weights(projector, ours.projector)
        self.predictor = with_weights(predictor, ours.predictor)
        self.bank = modules.NNMemoryBankModule(size=tuple(ours.support.entries.shape))
        self.bank.bank.copy_(ours.support.entries)
        self.learnt, self.criterion = self.encoder, NTXentLoss(settings.temperature)

    def forward(self, *views) -> torch.Tensor:
        first, second = (self.projector(self.encoder(*view)) for view in views)
        near_second = self.bank(second.detach(), update=False)
        near_first = self.bank(first.detach(), update=True)  # the paper queues the first view
        one_way = self.criterion(near_first, self.predictor(second))
        return (one_way + self.criterion(near_second, self.predictor(first))) / 2


# lightly's NNCLR also counts the other images of the same view as negatives. The paper's does not.
_MSN = {"method": "msn", "architecture": "vit-mini/4", "msn.mask_ratio": 0.3, "msn.focal_views": 2}
CASES = {
    "msn": (_MSN, LightlyMSN),
    "nnclr, with lightly's negatives": (
        {"method": "nnclr", "nnclr.same_view_negatives": True},
        LightlyNNCLR,
    ),
    "nnclr": ({"method": "nnclr"}, LightlyNNCLR),
}


def sample(folder: Path, count: int, side: int) -> tuple[np.ndarray, list[str]]:
    paths = random.Random(0).sample(sorted(folder.glob("*/*")), count)
    pixels = [Image.open(path).convert("RGB").resize((side, side)) for path in paths]
    return np.stack(pixels), [path.parent.name for path in paths]


@torch.no_grad()
def knn(encoder: nn.Module, start, train, test) -> float:
    def features(pixels):
        scaled = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
        small = nn.functional.interpolate(scaled, start.image_size, mode="area")
        return torch.cat([*map(encoder.eval(), start.preprocessing.normalise(small).split(256))])

    voters = KNeighborsClassifier(20, metric="cosine").fit(features(train[0]), train[1])
    return round(100 * voters.score(features(test[0]), test[1]), 1)


def stepper(model: nn.Module, settings):
    """A function that takes one step on the views at a learning rate, and gives the loss."""
    weights = {n: w for n, w in model.named_parameters() if w.requires_grad}
    decayed = {n for n, w in weights.items() if w.ndim > 1 and n != "prototypes"}
    optimizer = torch.optim.AdamW(
        {"params": [w], "weight_decay": settings.weight_decay * (n in decayed)}
        for n, w in weights.items()
    )

    def step(views, rate: float) -> float:
        for group in optimizer.param_groups:
            group["lr"] = rate
        (loss := model(*views)).backward()
        nn.utils.clip_grad_norm_(weights.values(), settings.clip_gradient_norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def compare(case: str, train, test, *, steps: int, seed: int) -> None:
    keys, their_class = CASES[case]
    recipe = complete_recipe(stated_settings(str(SETTING), keys), method=None, from_scratch=True)
    start = random_start(recipe.architecture, image_size=recipe.image_size, seed=seed)
    images = DecodedImages(train[0], np.tile(train[0].shape[1:3], (len(train[0]), 1)))
    hardware = select_hardware("cpu", "float32")
    ours = build_trainer(
        recipe, start, images, batch_size=recipe.batch_size, hardware=hardware, seed=seed
    )
    theirs, nudged = (their_class(ours.method, recipe) for _ in range(2))
    for weight in nudged.parameters():
        weight.data *= 1 + NUDGE * torch.randn_like(weight)
    their_step, nudged_step = (stepper(each, recipe.optimizer) for each in (theirs, nudged))
    views, losses, by_rounding = [], [], []
    for encoder in {ours.method.encoder, ours.method.learnt_encoder()}:
        encoder.register_forward_pre_hook(lambda _, inputs: views.append(inputs))
    for step in range(steps):
        metrics = ours.step(step, (step + 0.5) / steps)
        rate = float(metrics["learning_rate"])
        losses.append((float(metrics["loss"]), their_step(views, rate)))
        if step < FIRST_STEPS:
            by_rounding.append(abs(nudged_step(views, rate) - losses[-1][1]))
        views.clear()
    untrained, *learnt = (
        knn(each, start, train, test)
        for each in (start.encoder, ours.method.learnt_encoder(), theirs.learnt)
    )
    report(
        case=case,
        seed=seed,
        first_gap=abs(losses[0][0] - losses[0][1]),
        largest_early_gap=max(abs(a - b) for a, b in losses[:FIRST_STEPS]),
        largest_early_gap_by_rounding=max(by_rounding),
        losses_by_quarter=[
            [round(statistics.fmean(side), 4) for side in quarter.T]
            for quarter in np.array_split(losses, 4)
        ],
        knn=learnt,
        untrained=untrained,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    train = sample(args.data / "train", TRAIN_IMAGES, SIDE)
    test = sample(args.data / "test", TEST_IMAGES, SIDE)
    for seed in args.seeds:
        for case in CASES:
            compare(case, train, test, steps=args.steps, seed=seed)


if __name__ == "__main__":
    main()
