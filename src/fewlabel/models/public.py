"""Public weights: from the Hugging Face hub, from timm, or from a copy on disk."""

import json
import re
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from fewlabel.errors import InputError, first_line
from fewlabel.models.encoder import Weights
from fewlabel.models.pretrained import SUPPORTED, Pretrained, read_processor
from fewlabel.models.readers import READERS, Reader, msn_heads
from fewlabel.runtime.progress import say_once
from fewlabel.runtime.run_files import MODEL_DESCRIPTION

_WEIGHTS, _OLDER_WEIGHTS, _CONFIG = "model.safetensors", "pytorch_model.bin", "config.json"
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
# Their processors say what we assume without one, so a cache of their weights alone will do.
_USUAL_PROCESSING = "facebook/dinov2-"
# The default models stay at these commits, so that a command gives the same model next year.
_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/mobilenetv3_small_100.lamb_in1k": "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
}


def load_public(name: str) -> Pretrained:
    """Read a weights file, a folder as the hub lays it out, a hub id or a timm model's name."""
    path = Path(name).expanduser()
    if path.is_dir():
        return _from_folder(weights_file(path), name)
    if path.is_file():
        has_config = path.name in (_WEIGHTS, _OLDER_WEIGHTS)
        return _from_folder(path, name) if has_config else _from_file(path, {}, None, name)
    repository = _repository(name)
    config = _read_config(_download(repository, _CONFIG))
    _reader(config, name)  # refuses another kind of model before its download
    weights = _download(repository, _WEIGHTS, _OLDER_WEIGHTS)
    needs_processor = "architecture" not in config and not repository.startswith(_USUAL_PROCESSING)
    processor = _download_processor(repository) if needs_processor else None
    return _from_file(weights, config, processor, name)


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
        _refuse_mistyped_path(name)
        return name
    if len(path.parts) == 1:
        import timm

        tagged = timm.list_pretrained()
        if name in tagged or name in {each.partition(".")[0] for each in tagged}:
            return timm.get_pretrained_cfg(name).hf_hub_id or f"timm/{name}"
    raise InputError(
        f"{name!r} is not a file, a folder, a hub id or a timm model with weights. {SUPPORTED}"
    )


def _refuse_mistyped_path(name: str) -> None:
    """`runs/cats` has the form of a hub id. It is a path if the folders here suggest so."""
    from huggingface_hub import try_to_load_from_cache

    if name in _REVISIONS or isinstance(try_to_load_from_cache(name, _CONFIG), str):
        return
    runs = [file.parent.as_posix() for file in Path().glob(f"*/*/{MODEL_DESCRIPTION}")]
    similar = get_close_matches(name, runs, n=1, cutoff=0.8)
    if similar or Path(name).parent.is_dir():
        remedy = f"Did you mean {similar[0]}?" if similar else "Check its name."
        raise InputError(
            f"{name} does not exist. {remedy} If it is a model on the hub, first run "
            f"`hf download {name}`."
        )


def _download(repository: str, *filenames: str) -> Path:
    """The first of these files that the repository has."""
    if not (path := _fetch(repository, *filenames)):
        raise InputError(f"{repository!r} on huggingface.co has no {filenames[0]}. {SUPPORTED}")
    return path


def _download_processor(repository: str) -> Path | None:
    try:
        return _fetch(repository, *_PROCESSORS)
    except InputError:
        say_once(
            f"Warning: the {_PROCESSORS[0]} of {repository} could not be fetched, so images are "
            "prepared as is usual for its family. Check the network."
        )
        return None


def _fetch(repository: str, *filenames: str) -> Path | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, LocalEntryNotFoundError

    revision = _REVISIONS.get(repository)
    try:
        # The cache first, so that a machine without a network does not wait for one.
        known = {n: try_to_load_from_cache(repository, n, revision=revision) for n in filenames}
        for cached in known.values():
            if isinstance(cached, str):
                return Path(cached)
        for filename in (name for name in filenames if known[name] is None):  # not known to lack
            try:
                return Path(hf_hub_download(repository, filename, revision=revision))
            except EntryNotFoundError as error:
                if isinstance(error, LocalEntryNotFoundError):  # the hub did not answer
                    raise
        return None
    except GatedRepoError as error:
        raise InputError(
            f"{repository!r} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then log in with `hf auth login`, or set HF_TOKEN to a token of that account."
        ) from error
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


def _from_folder(weights: Path, name: str) -> Pretrained:
    config = _read_config(weights.with_name(_CONFIG))
    processors = [] if "architecture" in config else map(weights.with_name, _PROCESSORS)
    return _from_file(weights, config, next(filter(Path.exists, processors), None), name)


def _from_file(path: Path, config: dict[str, Any], processor: Path | None, name: str) -> Pretrained:
    if not path.exists():
        raise InputError(f"{name} holds no finished model. {SUPPORTED}")
    read = _reader(config, name)
    content, prototypes = _read(path), None
    if isinstance(content, dict) and "target_encoder" in content:  # as MSN's authors publish it
        content, prototypes = content["target_encoder"], content.get("prototypes")
    weights = _named_tensors(content, path)
    try:
        found = replace(read(weights, config, name), heads=msn_heads(weights, prototypes))
    except KeyError as error:
        raise InputError(f"{name} is incomplete: it lacks {error}. Copy it again.") from error
    if not processor:
        return found
    stated = _read_config(processor)
    try:
        own = read_processor(
            stated.get("image_processor", stated), found.preprocessing, found.patch_size
        )
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{processor} is damaged: {first_line(error)}. Copy it again.") from error
    return replace(found, preprocessing=own)
