"""Whether a start is loaded as it was before model format 4, for a run that began back then.

Such a run must resume with the encoder that it began with: the central 7/8 of each image, whatever
the publisher says, and timm's fixed-size models on enlarged images.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar

from fewlabel.runtime.context import set_temporarily

_in_force = ContextVar("earlier_loading", default=False)


def in_force() -> bool:
    return _in_force.get()


def scope() -> AbstractContextManager[None]:
    """The block that `choose` holds for."""
    return set_temporarily(_in_force, False)


def choose(*, earlier: bool) -> None:
    _in_force.set(earlier)
