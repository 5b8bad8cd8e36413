"""lightly's MSN and NNCLR, assembled from its parts with the sizes of one of our recipes."""

import copy
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

import timm
import torch
import torchvision
from lightly.data import LightlyDataset
from lightly.loss import MSNLoss, NTXentLoss
from lightly.models import modules, utils
from lightly.transforms import MSNTransform, SimCLRTransform, byol_transform
from lightly.utils.lars import LARS
from lightly.utils.scheduler import CosineWarmupScheduler
from torch import nn


def batches(folder: Path, transform, *, batch_size: int, workers: int) -> Iterator:
    """Lists of views, without end."""
    dataset = LightlyDataset(str(folder), transform=transform)
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size=batch_size,
        # One endless epoch, so that a small folder never leaves the workers idle.
        sampler=torch.utils.data.RandomSampler(dataset, num_samples=10**9),
        num_workers=workers,
        pin_memory=torch.cuda.is_available(),
    )
    yield from (views for views, _, _ in loader)


class NNCLR(nn.Module):
    def __init__(self, backbone: nn.Module, projector, predictor_width: int, queue: int) -> None:
        super().__init__()
        width, backbone.fc = backbone.fc.in_features, nn.Identity()
        hidden, out = projector[0], projector[-1]
        self.backbone = backbone
        self.projector = modules.NNCLRProjectionHead(width, hidden, out)
        self.predictor = modules.NNCLRPredictionHead(out, predictor_width, out)
        self.bank = modules.NNMemoryBankModule(size=(queue, out))
        self.criterion = NTXentLoss()

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        first, second = (self.projector(self.backbone(view)) for view in views)
        near_first = self.bank(first.detach(), update=False)
        near_second = self.bank(second.detach(), update=True)
        one_way = self.criterion(near_first, self.predictor(second))
        return (one_way + self.criterion(near_second, self.predictor(first))) / 2


def nnclr_example() -> tuple[NNCLR, torch.optim.Optimizer, SimCLRTransform]:
    """The settings of the NNCLR example in lightly's manual, which takes batches of 256."""
    model = NNCLR(torchvision.models.resnet18(), (512, 128), 512, 4096)
    return model, torch.optim.SGD(model.parameters(), lr=0.06), SimCLRTransform(input_size=32)


class MSN(nn.Module):
    def __init__(self, settings, vit: nn.Module) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = modules.MaskedVisionTransformerTIMM(
            vit, weight_initialization="skip", antialias=False, pos_embed_initialization="skip"
        )
        self.head = modules.heads.MSNProjectionHead(
            vit.embed_dim, settings.head[0], settings.head[-1]
        )
        self.targets = copy.deepcopy(nn.ModuleList([self.backbone, self.head])).requires_grad_(
            False
        )
        self.prototypes = nn.Parameter(torch.randn(settings.prototypes, settings.head[-1]))
        self.criterion = MSNLoss()

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        for leader, follower in zip((self.backbone, self.head), self.targets, strict=True):
            utils.update_momentum(leader, follower, self.settings.target_momentum)
        whole, anchor, *focal = views
        with torch.no_grad():
            targets = self.targets[1](self.targets[0](whole))
        shape = (len(anchor), self.backbone.sequence_length)
        keep, _ = utils.random_token_mask(shape, self.settings.mask_ratio, device=anchor.device)
        features = [self.backbone(anchor, idx_keep=keep)]
        if focal:
            features.append(self.backbone(torch.cat(focal)))
        return self.criterion(self.head(torch.cat(features)), targets, self.prototypes)


def _msn(recipe):
    size, patch = recipe.architecture.removeprefix("vit-").split("/")
    vit = timm.create_model(
        f"vit_{size}_patch16_224",
        img_size=recipe.image_size,
        patch_size=int(patch),
        num_classes=0,
        dynamic_img_size=True,
    )
    vit.pos_embed.requires_grad_(False)  # as lightly's own set-up leaves it
    model, augment = MSN(recipe.method_settings, vit), recipe.augment
    transform = MSNTransform(
        random_size=recipe.image_size,
        focal_size=model.settings.focal_size or 96,
        focal_crop_scale=model.settings.focal_area,
        cj_strength=0.5,
        gaussian_blur=augment.blur,
    )
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return model, torch.optim.AdamW(weights, lr=2e-4, fused=True), transform


def _nnclr(recipe):
    name, _, small_stem = recipe.architecture.partition("/")
    backbone, settings = getattr(torchvision.models, name)(), recipe.method_settings
    if small_stem:
        backbone.conv1, backbone.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    model = NNCLR(backbone, settings.projector, settings.predictor_width, settings.queue_size)
    shared = {"input_size": recipe.image_size, "min_scale": recipe.augment.crop_area[0]}
    transform = byol_transform.BYOLTransform(
        byol_transform.BYOLView1Transform(**shared, gaussian_blur=recipe.augment.blur),
        byol_transform.BYOLView2Transform(**shared, gaussian_blur=settings.second_view_blur),
    )
    return model, LARS(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-6), transform


def _take_step(model, optimizer, views: list[torch.Tensor], recipe, *, bfloat16: bool) -> None:
    with torch.autocast(views[0].device.type, torch.bfloat16, enabled=bfloat16):
        loss = model(views)
    loss.backward()
    if limit := recipe.optimizer.clip_gradient_norm:
        nn.utils.clip_grad_norm_(model.parameters(), limit)
    optimizer.step()
    optimizer.zero_grad()


def workload(recipe, folder: Path, *, bfloat16: bool, workers: int):
    """Functions that take a step, and that make one batch's views with a worker on every core."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    model, optimizer, transform = {"msn": _msn, "nnclr": _nnclr}[recipe.method](recipe)
    # Channels last is the faster layout for convolutions in bfloat16, and we use it too.
    layout = torch.channels_last if bfloat16 and recipe.method == "nnclr" else torch.preserve_format
    model.to(device, memory_format=layout)
    stream, view_stream = (
        batches(folder, transform, batch_size=recipe.batch_size, workers=count)
        for count in (workers, os.cpu_count())
    )

    def step() -> None:
        views = [view.to(device, non_blocking=True) for view in next(stream)]
        _take_step(model, optimizer, views, recipe, bfloat16=bfloat16)

    return step, lambda: next(view_stream)


def adapt(recipe, vit: nn.Module, folder: Path, *, steps: int, bfloat16: bool) -> None:
    """Train the last blocks of a public `vit` by MSN, with the recipe's views, rates and head."""
    augment, rates = recipe.augment, recipe.optimizer
    vit.requires_grad_(False)
    for part in (*vit.blocks[round(recipe.frozen_fraction * len(vit.blocks)) :], vit.norm):
        part.requires_grad_(True)
    model = MSN(recipe.method_settings, vit)
    model.backbone.mask_token.requires_grad_(False)
    transform = MSNTransform(
        random_size=recipe.image_size,
        focal_views=0,
        cj_bright=augment.brightness,
        cj_contrast=augment.contrast,
        cj_sat=augment.saturation,
        cj_hue=augment.hue,
        gaussian_blur=augment.blur,
        random_gray_scale=augment.grey,
        vf_prob=augment.vertical_flip,
    )
    groups = [
        {"params": [*model.head.parameters(), model.prototypes]},
        {"params": vit.parameters(), "lr": rates.learning_rate * rates.encoder_rate_factor},
    ]
    optimizer = torch.optim.AdamW(groups, rates.learning_rate, weight_decay=0.05, fused=True)
    schedule = CosineWarmupScheduler(optimizer, round(rates.warmup_fraction * steps), steps)
    stream = batches(folder, transform, batch_size=recipe.batch_size, workers=0)
    for views in islice(stream, steps):
        _take_step(model, optimizer, views, recipe, bfloat16=bfloat16)
        schedule.step()
