"""Letting a `torch.nn.Module` stand wherever a model is named."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any


@contextmanager
def as_folders(models: Any, *, image_size: int | None = None) -> Iterator[Any]:
    """A model, or a list of them, with a temporary model folder in place of each module."""
    is_list = isinstance(models, list | tuple)
    every = list(models) if is_list else [models]
    if not any(map(_is_module, every)):
        yield models
        return
    from fewlabel.models.tracing import write_module

    with TemporaryDirectory(prefix="fewlabel-", ignore_cleanup_errors=True) as scratch:
        for number, model in enumerate(every):
            if _is_module(model):
                every[number] = Path(scratch, str(number), type(model).__name__)
                write_module(model, every[number], image_size=image_size)
        yield every if is_list else every[0]


def _is_module(model: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever has a module has imported it
    return torch is not None and isinstance(model, torch.nn.Module)
