"""Telling one collection from another, wherever it is copied."""

import hashlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from fewlabel.data.images.kinds import MOST_FILE_BYTES
from fewlabel.data.images.origins import (
    Images,
    Item,
    Origin,
    Window,
    content,
    file_of,
    first_embedding,
    size_of,
)

SAMPLED = "sample "  # starts the digest of a collection that was too large to read whole
_MOST_BYTES, _MOST_FILES = 1 << 30, 100_000  # that are read: some seconds' worth
_MOST_LAZY_ITEMS = 256  # of a Dataset, which decodes each
_READERS = 4


def fingerprint(images: Images) -> str:
    """A digest of the images' names and sizes."""
    listing = "\0".join(f"{name}\0{size_of(origin)}" for name, origin in images.items())
    return hashlib.sha256(os.fsencode(listing)).hexdigest()[:16]


def content_digest(images: Images) -> str:
    """A digest of every byte or, in a large collection, of every byte of an even sample."""
    origins = list(images.values())
    stride = math.ceil(sum(map(_share_of_limit, origins))) or 1
    if stride > 1 and (embedding := first_embedding(images)):  # a table is read whole anyway
        return hashlib.sha256(embedding.held.items).hexdigest()[:16]
    chosen, size = origins[::stride], math.ceil(len(origins) / stride / _READERS)
    with ThreadPoolExecutor(_READERS) as pool:
        parts = pool.map(_digest, (chosen[n * size : (n + 1) * size] for n in range(_READERS)))
        digest = hashlib.sha256(b"".join(parts)).hexdigest()[:16]
    is_whole = stride == 1 and not any(isinstance(origin, Window) for origin in origins)
    return digest if is_whole else SAMPLED + digest


def changed_since(images: Images, moment_ns: int) -> list[str]:
    """The images whose files were written, renamed or copied here after that moment."""
    changed = []
    for name, origin in images.items():
        if file := file_of(origin):
            with suppress(OSError):
                status = file.stat()
                if max(status.st_mtime_ns, status.st_ctime_ns) > moment_ns:
                    changed.append(name)
    return changed


def _share_of_limit(origin: Origin) -> float:
    """How much of the limit on bytes, files or items this image would use up."""
    if not isinstance(origin, Item):
        return max((size_of(origin) or 0) / _MOST_BYTES, 1 / _MOST_FILES)
    items = origin.held.items
    if hasattr(items, "nbytes"):
        return items.nbytes / len(items) / _MOST_BYTES
    return 1 / (_MOST_FILES if isinstance(items, list | tuple) else _MOST_LAZY_ITEMS)


def _digest(origins: list[Origin]) -> bytes:
    digest = hashlib.sha256()
    for origin in origins:
        digest.update(hashlib.sha256(content(origin, MOST_FILE_BYTES)).digest())
    return digest.digest()
