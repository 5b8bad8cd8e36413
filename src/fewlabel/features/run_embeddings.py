"""Reading RUN/embeddings.safetensors, where runs kept their features before the store."""

import hashlib
import os

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fewlabel.data.images.fingerprints import changed_since
from fewlabel.data.images.origins import Images, Origin, file_of
from fewlabel.models.bundle import Bundle
from fewlabel.runtime.run_files import EMBEDDINGS


def read_run_embeddings(bundle: Bundle, images: Images) -> dict[str, Tensor]:
    """The features [D] that the run which `bundle` was loaded from has of these images."""
    if bundle.folder is None:
        return {}
    try:
        with safe_open(bundle.folder / EMBEDDINGS, "pt") as file:
            if file.metadata() != _metadata(bundle):
                return {}
            keys, features = file.get_tensor("keys").tolist(), file.get_tensor("features").clone()
    except (OSError, SafetensorError):
        return {}  # it only saves time
    by_key = dict(zip(keys, features, strict=True))
    # Their keys do not tell when a file was replaced by one of the same size and mtime.
    changed = set(changed_since(images, (bundle.folder / EMBEDDINGS).stat().st_mtime_ns))
    wanted = {name: _key(origin) for name, origin in images.items() if name not in changed}
    return {name: by_key[key] for name, key in wanted.items() if key in by_key}


def _metadata(bundle: Bundle) -> dict[str, str]:
    return {"format_version": "1", "preprocessing": bundle.preprocessing.model_dump_json()}


def _key(origin: Origin) -> int | None:
    if not ((file := file_of(origin)) and file.exists()):
        return None
    status = file.stat()
    stamp = f"{origin}\0{status.st_size} {status.st_mtime_ns} {status.st_mode}"
    return int.from_bytes(hashlib.sha256(os.fsencode(stamp)).digest()[:8], signed=True)
