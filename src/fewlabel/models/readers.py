"""Reading other libraries' weights. A plain ViT becomes ours, and any other family a timm model.

transformers' files keep one layout, while the names inside its classes change between releases.
So a run that holds such a model needs no transformers, and outlives its upgrades.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fewlabel.errors import InputError
from fewlabel.models import graph
from fewlabel.models.encoder import Weights
from fewlabel.models.pretrained import (
    SUPPORTED,
    Pretrained,
    published_preprocessing,
    require_config,
    timm_preprocessing,
)
from fewlabel.models.timm_backbone import TimmSpec
from fewlabel.models.vit import ViTSpec

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_HALVES = (0.5, 0.5, 0.5)

# Each table goes from transformers' names to timm's, in order. The first also has the names that
# the authors of DINOv2 and MSN use.
_VIT = {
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
_UNUSED_OF_VITS = ("mask_token", "head.", "classifier.", "pooler.", "fc.")
_MSN_HEAD_LAYERS = {"fc1": 0, "bn1": 1, "fc2": 3, "bn2": 4, "fc3": 6}


def msn_heads(weights: Weights, prototypes: object) -> Weights:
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
        spec, weights = _converted_vit(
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


def _converted_vit(weights: Weights, **known: Any) -> tuple[ViTSpec, Weights]:
    """Rename `weights` and read the architecture off their shapes; KeyError if they are no ViT's.

    `known` gives the fields of the spec that shapes cannot tell, where a config does.
    """
    ours = _renamed(weights, _VIT)
    ours = {name: tensor for name, tensor in ours.items() if not name.startswith(_UNUSED_OF_VITS)}
    _join_attention(ours, "query", "key", "value")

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


def read_timm(weights: Weights, config: dict[str, Any], name: str) -> Pretrained:
    """The encoder in a timm checkpoint. A plain ViT becomes ours, which can drop patches."""
    arguments, stated = config.get("model_args", {}), config.get("pretrained_cfg", {})
    spec = TimmSpec(
        name=config["architecture"],
        arguments=arguments,
        channels=arguments.get("in_chans", 3),
        any_size=True,
    )
    if not spec.needs_timm and stated.keys() >= {"input_size", "crop_pct", "mean", "std"}:
        ours = _prefixed({key: each for key, each in weights.items() if not key.startswith("fc.")})
        return Pretrained(spec, ours, timm_preprocessing(stated, stated["input_size"][-1]))
    import timm

    if not timm.is_model(spec.name):
        raise InputError(f"The installed timm does not know {spec.name!r}. Upgrade timm.")
    classes = {"num_classes": config["num_classes"]} if "num_classes" in config else {}
    model = timm.create_model(spec.name, **(spec.arguments | classes))
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"The weights in {name} do not fit {spec.name}. {SUPPORTED}") from error
    model.reset_classifier(0)
    published = model.pretrained_cfg | stated
    size = published["input_size"][-1]
    if _is_plain_vit(model):
        heads, eps = model.blocks[0].attn.num_heads, model.norm.eps
        vit, ours = _converted_vit(
            model.state_dict(), heads=heads, norm_eps=eps, antialias_positions=True
        )
        return Pretrained(vit, ours, timm_preprocessing(published, size, vit.patch_size))
    with torch.device("meta"):
        encoder = spec.build()
    preprocessing = timm_preprocessing(
        published, size, encoder.patch_size, has_one_size=encoder.has_one_size
    )
    return Pretrained(spec, model.state_dict(prefix="model."), preprocessing)


def _is_plain_vit(model: Any) -> bool:
    """Whether our ViT, which can drop patches, computes what this timm model does."""
    from timm.layers import Mlp
    from timm.models.vision_transformer import Block, VisionTransformer

    if type(model) is not VisionTransformer or type(model.blocks[0]) is not Block:
        return False
    block = model.blocks[0]
    extras = (model.norm_pre, model.fc_norm, block.attn.q_norm)
    return (
        model.global_pool == "token"
        and (model.no_embed_class or not model.num_reg_tokens)
        and not hasattr(model.patch_embed, "backbone")
        and all(isinstance(extra, nn.Identity) for extra in extras)
        and type(block.mlp) is Mlp
        and type(block.mlp.act).__name__ == "GELU"
        and block.attn.qkv.bias is not None
    )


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
    _join_attention(ours, "q_proj", "k_proj", "v_proj")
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


def _join_attention(weights: Weights, query: str, key: str, value: str) -> None:
    """Put one `qkv` in the place of each attention's three layers of these names."""
    for name in [name for name in weights if f".attn.{query}." in name]:
        parts = [weights.pop(name.replace(query, part)) for part in (query, key, value)]
        weights[name.replace(query, "qkv")] = torch.cat(parts)


def _prefixed(weights: Weights) -> Weights:
    return {f"model.{name}": tensor for name, tensor in weights.items()}


def _spec(name: str, arguments: dict[str, Any], config: dict[str, Any]) -> TimmSpec:
    channels = config.get("num_channels", 3)
    return TimmSpec(name=name, arguments=arguments, channels=channels, any_size=True)


Reader = Callable[[Weights, dict[str, Any], str], Pretrained]  # from weights, config and name
# By the model_type in config.json.
READERS: dict[str, Reader] = {
    **dict.fromkeys(("dinov2", "dinov2_with_registers", "vit_msn", "vit"), read_vit),
    "dinov3_vit": read_dinov3,
    **dict.fromkeys(("clip", "clip_vision_model"), read_clip),
    **dict.fromkeys(
        ("siglip", "siglip_vision_model", "siglip2", "siglip2_vision_model"), read_siglip
    ),
    **dict.fromkeys(("convnext", "convnextv2", "dinov3_convnext"), read_convnext),
    "resnet": read_resnet,
    "timm": read_timm,
    graph.MODEL_TYPE: graph.read_graph,
}
