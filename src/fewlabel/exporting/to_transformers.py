"""A folder that transformers opens as a DINOv2, which every one of our ViTs can be written as."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabel.errors import InputError
from fewlabel.exporting import shared
from fewlabel.models.bundle import Bundle, load_bundle
from fewlabel.models.public import read_tensors
from fewlabel.models.vit import ViT, require_vit
from fewlabel.runtime.files import write_tensors

_RENAMES = {
    r"^cls_token": "embeddings.cls_token",
    r"^reg_token": "embeddings.register_tokens",
    r"^pos_embed": "embeddings.position_embeddings",
    r"^patch_embed\.proj": "embeddings.patch_embeddings.projection",
    r"^blocks": "encoder.layer",
    r"^norm": "layernorm",
    r"attn\.proj": "attention.output.dense",
    r"attn\.qkv": "attention.attention.qkv",
    r"ls(\d)\.gamma": r"layer_scale\1.lambda1",
}
_BICUBIC = 3  # as Pillow numbers it


def require_supported(bundle: Bundle) -> ViT:
    refusal = "Only a plain ViT is written for transformers. Use --format onnx or timm."
    vit = require_vit(bundle.encoder, refusal)
    if vit.spec.mlp_width % vit.spec.width:
        raise InputError(refusal)
    return vit


def write(bundle: Bundle, folder: Path) -> float:
    vit, classifier = require_supported(bundle), bundle.classifier
    # Of transformers' two classes, only the one for registers resizes positions with antialiasing.
    spec, with_registers = vit.spec, vit.spec.antialias_positions
    kind = "dinov2_with_registers" if with_registers else "dinov2"
    family = "Dinov2WithRegisters" if with_registers else "Dinov2"
    weights = _renamed(vit)
    config: dict[str, Any] = {
        "model_type": kind,
        "architectures": [family + ("ForImageClassification" if classifier else "Model")],
        "hidden_size": spec.width,
        "num_hidden_layers": spec.depth,
        "num_attention_heads": spec.heads,
        "mlp_ratio": spec.mlp_width // spec.width,
        "layer_norm_eps": spec.norm_eps,
        "image_size": spec.grid * spec.patch_size,
        "patch_size": spec.patch_size,
        "num_channels": spec.channels,
        **({"num_register_tokens": spec.registers} if with_registers else {}),
        "fewlabel": shared.description(bundle)
        | {"centre": classifier and classifier.mean.tolist()},
    }
    if classifier:
        weight, bias = shared.linear_head(classifier)
        weights = {f"{kind}.{name}": tensor for name, tensor in weights.items()}
        # Their head also reads the mean of the patches.
        weights |= {"classifier.weight": F.pad(weight, (0, spec.width)), "classifier.bias": bias}
        config["id2label"] = dict(enumerate(classifier.classes))
        config["label2id"] = {name: number for number, name in enumerate(classifier.classes)}
    write_tensors(folder / "model.safetensors", weights, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if bundle.bands.are_colours and not bundle.bands.wide:
        (folder / "preprocessor_config.json").write_text(json.dumps(_processor(bundle), indent=2))
    return _check(bundle, folder)


def _renamed(vit: ViT) -> dict[str, Tensor]:
    spec = vit.spec
    # What their model always has, with values that change nothing.
    neutral = {
        f"blocks.{n}.ls{m}.gamma": torch.ones(spec.width) for n in range(spec.depth) for m in (1, 2)
    }
    neutral["embeddings.mask_token"] = torch.zeros(1, spec.width)
    if spec.antialias_positions:
        neutral["reg_token"] = torch.zeros(1, 0, spec.width)
    weights = {}
    for name, tensor in (neutral | vit.state_dict()).items():
        for ours, theirs in _RENAMES.items():
            name = re.sub(ours, theirs, name)
        parts = ("query", "key", "value") if "qkv" in name else ("",)
        for part, rows in zip(parts, tensor.chunk(len(parts)), strict=True):
            weights[name.replace("qkv", part)] = rows.clone()
    return weights


def _processor(bundle: Bundle) -> dict[str, Any]:
    size, (mean, std) = bundle.image_size, bundle.preprocessing.statistics
    crop, square = bundle.preprocessing.crop, {"height": size, "width": size}
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": round(size / crop)} if crop else square,
        "crop_size": square,
        "resample": _BICUBIC,
        "image_mean": mean,
        "image_std": std,
    }


def _check(bundle: Bundle, folder: Path) -> float:
    """transformers is no dependency, so the files go through our own reader of its format."""
    encoder, stored = load_bundle(folder).encoder.eval(), read_tensors(folder / "model.safetensors")
    gaps = []
    for count, size in ((1, None), (3, bundle.image_size + 2 * encoder.patch_size)):
        images = bundle.preprocessing.normalise(shared.trial_images(bundle, count, size))
        features, exported = bundle.encoder(images), encoder(images)
        gaps.append(shared.difference(exported, features))
        if bundle.classifier:
            both = F.pad(exported, (0, encoder.width), value=1)
            logits = F.linear(both, stored["classifier.weight"], stored["classifier.bias"])
            gaps.append(shared.head_difference(logits, features, bundle.classifier))
    return max(gaps)
