"""Narrow networks under the usual names, for tests of what does not depend on their size."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from fewlabel.index import planner
from fewlabel.models import convnet, vit
from fewlabel.recipes import recipe

_WIDTH = 64
_HEADS = ("head", "projector", "predictor_width", "decoder_width")


@contextmanager
def narrow_networks():
    """The convnet, vit-mini, and the heads in each method's usual recipes."""

    def read(name, **where):
        flat = plain(name, **where)
        if name.endswith(("-scratch", "-adapt", "from-index")):
            flat |= {k: _narrowed(v) for k, v in flat.items() if k.rpartition(".")[2] in _HEADS}
        return flat

    plain = recipe._read
    with (
        patch.object(convnet, "ConvNetSpec", partial(convnet.ConvNetSpec, widths=(8, 16, 32, 64))),
        patch.dict(vit.VIT_SIZES, mini=(32, 2, 2)),
        patch.object(recipe, "_read", read),
    ):
        yield


def frozen_by_default():
    """The planner finds no time for adapting, unless the options ask for it."""

    def plan_tuning(work, *rest):
        return plain(work, *rest) if work.must_tune else None

    plain = planner.plan_tuning
    return patch.object(planner, "plan_tuning", plan_tuning)


def _narrowed(widths):
    return [*map(_narrowed, widths)] if isinstance(widths, list) else min(widths, _WIDTH)
