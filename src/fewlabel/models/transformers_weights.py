"""transformers' CLIP, SigLIP, DINOv3, ConvNeXt and ResNet, as timm models that compute the same.

Their files keep one layout, while the names inside transformers' classes change between releases.
So a run that holds such a model needs no transformers, and outlives its upgrades.
"""

import math
import re
from typing import Any

import torch

from fewlabel.models.encoder import Weights
from fewlabel.models.pretrained import Pretrained, published_preprocessing, require_config
from fewlabel.models.timm_backbone import TimmSpec

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_HALVES = (0.5, 0.5, 0.5)

# Each table goes from transformers' names to timm's, in order.
_TOWER = {
    r"^vision_model\.": "",
    r"^embeddings\.class_embedding": "cls_token",
    r"^embeddings\.patch_embedding": "patch_embed.proj",
    r"^embeddings\.position_embedding\.weight": "pos_embed",
    r"^pre_layrnorm": "norm_pre",
    r"^post_layernorm": "norm",
    r"^encoder\.layers": "blocks",
    r"layer_norm(\d)": r"norm\1",
    r"self_attn": "attn",
    r"out_proj": "proj",
    r"^head\.probe": "attn_pool.latent",
    r"^head\.layernorm": "attn_pool.norm",
    r"^head(\.attention)?": "attn_pool",
}
_DINOV3 = {
    r"^(dinov3_vit\.|model\.)+": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.patch_embeddings": "patch_embed.proj",
    r"^layer\.": "blocks.",
    r"attention": "attn",
    r"o_proj": "proj",
    r"layer_scale(\d)\.lambda1": r"gamma_\1",
    r"down_proj": "fc2",
    r"gate_proj": "fc1_g",
}
_CONVNEXT = {
    r"^(convnext(v2)?\.|dinov3_convnext\.|model\.|encoder\.)+": "",
    r"^embeddings\.patch_embeddings": "stem.0",
    r"^embeddings\.layernorm": "stem.1",
    r"^stages\.0\.downsample_layers": "stem",
    r"downsampl(e_layers|ing_layer)": "downsample",
    r"^layer_?norm": "head.norm",
    r"layer_?norm": "norm",
    r"\.layers\.": ".blocks.",
    r"dwconv|depthwise_conv": "conv_dw",
    r"(?:pwconv|pointwise_conv)(\d)": r"mlp.fc\1",
    r"layer_scale_parameter": "gamma",
    r"grn": "mlp.grn",
}
_RESNET = {
    r"^resnet\.": "",
    r"^embedder\.embedder": "layer.0",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
    r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"^encoder\.stages\.(\d)\.layers": lambda match: f"layer{int(match[1]) + 1}",
}
_UNUSED = re.compile(r"^(text_|visual_projection|logit_|classifier\.)|position_ids|mask_token")


def read_clip(weights: Weights, config: dict[str, Any], name: str) -> Pretrained:
    """The vision tower. Its output is the class token, before the projection to text's space."""
    tower = _vision_config(config, patch_size=32, hidden_act="quick_gelu")
    require_config(tower, name, layer_norm_eps=[1e-5], hidden_act=[*_ACTIVATIONS])
    ours = _tower_weights(weights)
    ours["cls_token"] = ours["cls_token"].view(1, 1, -1)
    arguments = _tower_arguments(tower, ours)
    spec = _spec("vit_base_patch32_clip_224", arguments, tower)
    size, patch = arguments["img_size"], tower["patch_size"]
    usual = published_preprocessing(size, patch, crop=1.0, mean=_CLIP_MEAN, std=_CLIP_STD)
    return Pretrained(spec, _prefixed(ours), usual, patch_size=patch)


def read_siglip(weights: Weights, config: dict[str, Any], name: str) -> Pretrained:
    """The vision tower of SigLIP or SigLIP 2, with its attention pooling."""
    tower = _vision_config(config, patch_size=16, hidden_act="gelu_pytorch_tanh")
    require_config(
        tower, name, layer_norm_eps=[1e-6], hidden_act=[*_ACTIVATIONS], vision_use_head=[True]
    )
    ours, patch = _tower_weights(weights), tower["patch_size"]
    for kind in ("weight", "bias"):
        joined = ours.pop(f"attn_pool.in_proj_{kind}")
        ours[f"attn_pool.q.{kind}"], ours[f"attn_pool.kv.{kind}"] = joined.tensor_split(
            [len(joined) // 3]
        )
    if (stem := ours["patch_embed.proj.weight"]).ndim == 2:  # NaFlex reads flattened patches
        ours["patch_embed.proj.weight"] = stem.view(len(stem), patch, patch, -1).permute(0, 3, 1, 2)
    arguments = _tower_arguments(tower, ours)
    spec = _spec("vit_base_patch16_siglip_224", arguments, tower)
    size = arguments["img_size"]
    usual = published_preprocessing(size, patch, crop=None, mean=_HALVES, std=_HALVES)
    return Pretrained(spec, _prefixed(ours), usual, patch_size=patch)


def read_dinov3(weights: Weights, config: dict[str, Any], name: str) -> Pretrained:
    is_gated, patch = config.get("use_gated_mlp", False), config["patch_size"]
    require_config(config, name, layer_norm_eps=[1e-5], hidden_act=["silu" if is_gated else "gelu"])
    ours = _renamed(weights, _DINOV3 | {"up_proj": "fc1_x" if is_gated else "fc1"})
    if not (registers := ours["reg_token"].shape[1]):
        del ours["reg_token"]
    arguments = _transformer_sizes(config, ours) | {
        "num_reg_tokens": registers,
        "qkv_fused": False,
        "qkv_bias": config.get("query_bias", True),
        "swiglu_mlp": is_gated,
        "swiglu_align_to": 1,  # any alignment keeps the gate's weights apart, as they are here
        "rope_temperature": config.get("rope_theta", 100.0),
        "global_pool": "token",
    }
    spec = _spec("vit_small_patch16_dinov3", arguments, config)
    usual = published_preprocessing(config.get("image_size", 224), patch, crop=None)
    return Pretrained(spec, _prefixed(ours), usual, patch_size=patch)


def read_convnext(weights: Weights, config: dict[str, Any], name: str) -> Pretrained:
    """ConvNeXt, its V2, or DINOv3's."""
    require_config(config, name, hidden_act=["gelu"], layer_norm_eps=[1e-12, 1e-6])
    ours = _renamed(weights, _CONVNEXT)
    ours |= {key: tensor.flatten() for key, tensor in ours.items() if ".grn." in key}
    arguments = {
        "depths": config["depths"],
        "dims": config["hidden_sizes"],
        "patch_size": config.get("patch_size", 4),
    }
    usual = published_preprocessing(config.get("image_size", 224))
    if config["model_type"] == "dinov3_convnext":
        usual = published_preprocessing(usual.image_size, crop=None)
    like = "convnextv2_tiny" if config["model_type"] == "convnextv2" else "convnext_tiny"
    return Pretrained(_spec(like, arguments, config), _prefixed(ours), usual)


def read_resnet(weights: Weights, config: dict[str, Any], name: str) -> Pretrained:
    require_config(
        config,
        name,
        hidden_act=["relu"],
        downsample_in_first_stage=[False],
        downsample_in_bottleneck=[False],
    )
    like, expansion = ("resnet18", 1) if config.get("layer_type") == "basic" else ("resnet50", 4)
    widths = [width // expansion for width in config["hidden_sizes"]]
    spec = _spec(like, {"layers": config["depths"], "channels": widths}, config)
    return Pretrained(spec, _prefixed(_renamed(weights, _RESNET)), published_preprocessing(224))


def _vision_config(config: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Files leave out the values that are their class's `defaults`."""
    stated = config.get("vision_config", config) | (config.get("vision_config_dict") or {})
    return {"num_attention_heads": 12} | defaults | stated


def _tower_weights(weights: Weights) -> Weights:
    ours = _renamed(weights, _TOWER)
    ours["pos_embed"] = ours["pos_embed"][None]
    for query in [name for name in ours if ".q_proj." in name]:
        parts = [ours.pop(query.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        ours[query.replace("q_proj", "qkv")] = torch.cat(parts)
    return ours


def _tower_arguments(tower: dict[str, Any], ours: Weights) -> dict[str, Any]:
    return _transformer_sizes(tower, ours) | {
        "img_size": math.isqrt(ours["pos_embed"].shape[1]) * tower["patch_size"],
        "act_layer": _ACTIVATIONS[tower["hidden_act"]],
    }


def _transformer_sizes(config: dict[str, Any], ours: Weights) -> dict[str, Any]:
    width, hidden = ours["blocks.0.mlp.fc2.weight"].shape
    return {
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": sum(name.endswith(".norm1.weight") for name in ours),
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": (hidden + 0.5) / width,  # timm rounds the product down
    }


def _renamed(weights: Weights, renames: dict[str, Any]) -> Weights:
    ours = {}
    for name, tensor in weights.items():
        if not _UNUSED.search(name):
            for theirs, replacement in renames.items():
                name = re.sub(theirs, replacement, name)
            ours[name] = tensor
    return ours


def _prefixed(weights: Weights) -> Weights:
    return {f"model.{name}": tensor for name, tensor in weights.items()}


def _spec(name: str, arguments: dict[str, Any], config: dict[str, Any]) -> TimmSpec:
    channels = config.get("num_channels", 3)
    return TimmSpec(name=name, arguments=arguments, channels=channels, any_size=True)
