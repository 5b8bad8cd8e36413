"""Public weights: from the Hugging Face hub, from timm, or from a copy on disk."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from fewlabel.errors import InputError, first_line
from fewlabel.models.architectures import READERS, Reader
from fewlabel.models.encoder import Weights
from fewlabel.models.pretrained import SUPPORTED, Pretrained
from fewlabel.models.vit_weights import msn_heads

_WEIGHTS, _OLDER_WEIGHTS, _CONFIG = "model.safetensors", "pytorch_model.bin", "config.json"


def load_public(name: str) -> Pretrained:
    """Read a weights file, a folder as the hub lays it out, a hub id or a timm model's name."""
    path = Path(name).expanduser()
    if path.is_dir():
        return _from_file(weights_file(path), _read_config(path / _CONFIG), name)
    if path.is_file():
        has_config = path.name in (_WEIGHTS, _OLDER_WEIGHTS)
        return _from_file(path, _read_config(path.with_name(_CONFIG)) if has_config else {}, name)
    repository = _repository(name)
    config = _read_config(_download(repository, _CONFIG))
    _reader(config, name)  # refuses another kind of model before its download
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
        raise InputError(f"{path} is not a plain dictionary of weights. {SUPPORTED}")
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
        f"{name!r} is not a file, a folder, a hub id or a timm model with weights. {SUPPORTED}"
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


def _reader(config: dict[str, Any], name: str) -> Reader:
    kind = "timm" if "architecture" in config else config.get("model_type", "dinov2")
    if kind not in READERS:
        raise InputError(f"{name} is a {kind!r} model, which fewlabel cannot load. {SUPPORTED}")
    return READERS[kind]


def _from_file(path: Path, config: dict[str, Any], name: str) -> Pretrained:
    if not path.exists():
        raise InputError(f"{name} holds no finished model. {SUPPORTED}")
    read = _reader(config, name)
    content, prototypes = _read(path), None
    if isinstance(content, dict) and "target_encoder" in content:  # as MSN's authors publish it
        content, prototypes = content["target_encoder"], content.get("prototypes")
    weights = _named_tensors(content, path)
    return replace(read(weights, config, name), heads=msn_heads(weights, prototypes))
