"""Other libraries' ViT weights, rearranged for ours."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fewlabel.errors import InputError
from fewlabel.models.encoder import Weights
from fewlabel.models.pretrained import Pretrained, published_preprocessing, require_config
from fewlabel.models.vit import ViTSpec

# The names of DINOv2 and MSN, in transformers' files and in their authors', to timm's.
_RENAMES = {
    r"^(dinov2(_with_registers)?|vit|module)\.": "",
    r"^embeddings\.": "",
    r"^patch_embeddings\.projection": "patch_embed.proj",
    r"^position_embeddings": "pos_embed",
    r"^register_tokens": "reg_token",
    r"^encoder\.layer": "blocks",
    r"^layernorm": "norm",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
_UNUSED = ("mask_token", "head.", "classifier.", "pooler.", "fc.")
_MSN_HEAD_LAYERS = {"fc1": 0, "bn1": 1, "fc2": 3, "bn2": 4, "fc3": 6}


def msn_heads(weights: Mapping[str, Tensor], prototypes: object) -> Weights:
    """The head and prototypes of a published MSN checkpoint, by their names in our MSN."""
    heads = {}
    for name, tensor in weights.items():
        if match := re.fullmatch(r"(?:module\.)?fc\.(fc[123]|bn[12])\.(\w+)", name):
            for head in ("head", "target_head"):
                heads[f"{head}.{_MSN_HEAD_LAYERS[match[1]]}.{match[2]}"] = tensor
    return heads | ({"prototypes": prototypes} if heads and isinstance(prototypes, Tensor) else {})


def read_vit(weights: Weights, config: dict[str, Any], name: str) -> Pretrained:
    """The encoder in a ViT, DINOv2 or MSN checkpoint, or in a bare file of a ViT's weights."""
    require_config(config, name, hidden_act=["gelu"])
    fields = {"num_attention_heads": "heads", "layer_norm_eps": "norm_eps"}
    try:
        spec, weights = convert_vit(
            weights, **{fields[k]: config[k] for k in fields if k in config}
        )
    except KeyError as error:
        raise InputError(
            f"{name} does not hold a ViT that fewlabel can load: it lacks {error}. For a timm "
            "model, give a folder with its model.safetensors and config.json."
        ) from error
    size, patch = spec.grid * spec.patch_size, spec.patch_size
    usual = published_preprocessing(size, patch)
    if config.get("model_type") == "vit":
        usual = published_preprocessing(size, patch, crop=None, mean=[0.5] * 3, std=[0.5] * 3)
    return Pretrained(spec, weights, usual, patch_size=patch)


def convert_vit(weights: Mapping[str, Tensor], **known: Any) -> tuple[ViTSpec, Weights]:
    """Rename `weights` and read the architecture off their shapes; KeyError if they are no ViT's.

    `known` gives the fields of the spec that shapes cannot tell, where a config does.
    """
    ours = {}
    for name, tensor in weights.items():
        for theirs, replacement in _RENAMES.items():
            name = re.sub(theirs, replacement, name)
        if not name.startswith(_UNUSED):
            ours[name] = tensor
    for query in [name for name in ours if ".attn.query." in name]:
        parts = [ours.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        ours[query.replace("query", "qkv")] = torch.cat(parts)

    width, channels, patch_size, _ = ours["patch_embed.proj.weight"].shape
    grid = math.isqrt(ours["pos_embed"].shape[1])
    if ours["pos_embed"].shape[1] == grid**2:  # the class token has no position of its own
        ours["pos_embed"] = torch.nn.functional.pad(ours["pos_embed"], (0, 0, 1, 0))
    # Models with a place for registers, even an empty one, resize positions with antialiasing.
    usual: dict[str, Any] = {
        "heads": max(1, width // 64),
        "antialias_positions": "reg_token" in ours,
    }
    if not (registers := ours.get("reg_token", torch.empty(1, 0)).shape[1]):
        ours.pop("reg_token", None)
    spec = ViTSpec(
        patch_size=patch_size,
        width=width,
        depth=sum(name.endswith(".attn.qkv.weight") for name in ours),
        mlp_width=len(ours["blocks.0.mlp.fc1.weight"]),
        grid=grid,
        channels=channels,
        layer_scale="blocks.0.ls1.gamma" in ours,
        registers=registers,
        **(usual | known),
    )
    return spec, ours
