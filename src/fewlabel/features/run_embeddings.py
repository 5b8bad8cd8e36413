"""Reading RUN/embeddings.safetensors, where runs kept their features before the store."""

import hashlib
import os

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fewlabel.data.images.origins import Images, Origin, stamp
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
            keys, features = file.get_tensor("keys").tolist(), file.get_tensor("features")
    except (OSError, SafetensorError):
        return {}  # it only saves time
    by_key = dict(zip(keys, features, strict=True))
    return {name: by_key[key] for name in images if (key := _key(images[name])) in by_key}


def _metadata(bundle: Bundle) -> dict[str, str]:
    return {"format_version": "1", "preprocessing": bundle.preprocessing.model_dump_json()}


def _key(origin: Origin) -> int:
    digest = hashlib.sha256(os.fsencode(stamp(origin))).digest()
    return int.from_bytes(digest[:8], signed=True)
