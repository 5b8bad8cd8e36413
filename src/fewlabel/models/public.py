"""Public weights: from the Hugging Face hub, from timm, or from a copy on disk."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from fewlabel.errors import InputError, first_line
from fewlabel.models.architectures import EncoderSpec
from fewlabel.models.convnet import TimmSpec
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.models.vit_weights import Weights, convert_vit, msn_heads

_WEIGHTS, _OLDER_WEIGHTS, _CONFIG = "model.safetensors", "pytorch_model.bin", "config.json"
_SUPPORTED = "Use a fewlabel run, or a DINOv2, MSN or timm model such as facebook/dinov2-small."
_LARGEST_USEFUL_SIZE = 224  # DINOv2 is published at 518 px, but is evaluated at this size


@dataclass(frozen=True)
class PublicWeights:
    spec: EncoderSpec
    weights: Weights
    preprocessing: Preprocessing
    heads: Weights = field(default_factory=dict)


def load_public(name: str) -> PublicWeights:
    """Read a weights file, a folder as the hub lays it out, a hub id or a timm model's name."""
    path = Path(name).expanduser()
    if path.is_dir():
        return _from_file(weights_file(path), _read_config(path / _CONFIG), name)
    if path.is_file():
        has_config = path.name in (_WEIGHTS, _OLDER_WEIGHTS)
        return _from_file(path, _read_config(path.with_name(_CONFIG)) if has_config else {}, name)
    repository = _repository(name)
    config = _read_config(_download(repository, _CONFIG))
    _require_supported(config, name)
    return _from_file(_download(repository, _WEIGHTS, _OLDER_WEIGHTS), config, name)


def weights_file(folder: Path) -> Path:
    return folder / (_WEIGHTS if (folder / _WEIGHTS).exists() else _OLDER_WEIGHTS)


def read_tensors(path: Path) -> Weights:
    return _named_tensors(_read(path), path)


def _read(path: Path) -> Any:
    """Read a file of tensors without running any code from it."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling raises all sorts on a file of another kind
        raise InputError(
            f"Cannot read weights from {path}: it is missing, damaged or holds more than tensors. "
            "Copy it again, or give another model."
        ) from error


def _named_tensors(content: Any, path: Path) -> Weights:
    if not isinstance(content, dict) or not all(isinstance(t, Tensor) for t in content.values()):
        raise InputError(f"{path} is not a plain dictionary of weights. {_SUPPORTED}")
    return content


def _repository(name: str) -> str:
    path = Path(name)
    is_file_name = path.suffix in (".safetensors", ".pth", ".pt", ".bin", ".tar")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not is_file_name:
        return name
    if len(path.parts) == 1:
        import timm

        tagged = timm.list_pretrained()
        if name in tagged or name in {each.partition(".")[0] for each in tagged}:
            return timm.get_pretrained_cfg(name).hf_hub_id or f"timm/{name}"
    raise InputError(
        f"{name!r} is not a file, a folder, a hub id or a timm model with weights. {_SUPPORTED}"
    )


def _download(repository: str, *filenames: str) -> Path:
    """The first of these files that the repository has."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    try:
        # The cache first, so that a machine without a network does not wait for one.
        for filename in filenames:
            if isinstance(cached := try_to_load_from_cache(repository, filename), str):
                return Path(cached)
        for filename in filenames[:-1]:
            with suppress(EntryNotFoundError):
                return Path(hf_hub_download(repository, filename))
        return Path(hf_hub_download(repository, filenames[-1]))
    except Exception as error:  # the hub client passes on its HTTP library's errors
        raise InputError(
            f"Could not fetch {repository!r} from huggingface.co ({type(error).__name__}), and "
            "there is no such folder here. Check the name and the network; or give a local file, "
            f"as in --init path/to/{_WEIGHTS}; or train from scratch with --init none."
        ) from error


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Copy it again.") from error


def _require_supported(config: dict[str, Any], name: str) -> None:
    kind = config.get("model_type", "dinov2")
    if "architecture" not in config and kind not in ("dinov2", "dinov2_with_registers", "vit_msn"):
        raise InputError(f"{name} is a {kind!r} model, which fewlabel cannot load. {_SUPPORTED}")


def _from_file(path: Path, config: dict[str, Any], name: str) -> PublicWeights:
    if not path.exists():
        raise InputError(f"{name} holds no finished model. {_SUPPORTED}")
    _require_supported(config, name)
    content, prototypes = _read(path), None
    if isinstance(content, dict) and "target_encoder" in content:  # as MSN's authors publish it
        content, prototypes = content["target_encoder"], content.get("prototypes")
    weights = _named_tensors(content, path)
    heads = msn_heads(weights, prototypes)
    if "architecture" in config:
        return _from_timm(weights, config, name)
    fields = {"num_attention_heads": "heads", "layer_norm_eps": "norm_eps"}
    try:
        spec, weights = convert_vit(
            weights, **{fields[k]: config[k] for k in fields if k in config}
        )
    except KeyError as error:
        raise InputError(
            f"{name} does not hold a ViT that fewlabel can load: it lacks {error}. For a timm "
            f"model, give a folder with its {_WEIGHTS} and {_CONFIG}."
        ) from error
    return PublicWeights(spec, weights, _preprocessing(spec.grid * spec.patch_size), heads)


def _from_timm(weights: Weights, config: dict[str, Any], name: str) -> PublicWeights:
    import timm

    spec = TimmSpec(name=config["architecture"], arguments=config.get("model_args", {}))
    if not timm.is_model(spec.name):
        raise InputError(f"The installed timm does not know {spec.name!r}. Upgrade timm.")
    classes = {"num_classes": config["num_classes"]} if "num_classes" in config else {}
    model = timm.create_model(spec.name, **(spec.arguments | classes))
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"The weights in {name} do not fit {spec.name}. {_SUPPORTED}") from error
    model.reset_classifier(0)
    published = model.pretrained_cfg | config.get("pretrained_cfg", {})
    preprocessing = _preprocessing(
        published["input_size"][-1], mean=published["mean"], std=published["std"]
    )
    if _is_plain_vit(model):
        heads, eps = model.blocks[0].attn.num_heads, model.norm.eps
        vit = convert_vit(model.state_dict(), heads=heads, norm_eps=eps, antialias_positions=True)
        return PublicWeights(*vit, preprocessing)
    return PublicWeights(spec, model.state_dict(prefix="model."), preprocessing)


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


def _preprocessing(published_size: int, **statistics: Any) -> Preprocessing:
    return Preprocessing(image_size=min(published_size, _LARGEST_USEFUL_SIZE), **statistics)
