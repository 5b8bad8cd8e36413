"""Every method, and every variant of one."""

import pytest

from fewlabel.methods import METHODS

VIT = {"architecture": "vit-mini/8"}
ON_TOKENS = ("mae", "ibot")
VARIANTS = [
    *((method, VIT) for method in METHODS),
    *((method, {}) for method in METHODS if method not in ON_TOKENS),
    ("msn", VIT | {"msn.mask_ratio": 0}),
    ("msn", VIT | {"msn.focal_views": 2, "frozen_fraction": 0.5}),
    ("msn", {"msn.focal_views": 2, "msn.random_views": 0}),
    ("msn", VIT | {"msn.focal_views": 2, "msn.focal_mode": "block"}),
    ("msn", {"msn.views_share": "geometry"}),
    ("msn", {"msn.views_share": "everything"}),
    ("msn", {"msn.sinkhorn_iterations": 0}),
    ("msn", {"msn.target_temperature": 0.1}),
    ("msn", {"msn.me_max_weight": 0}),
    ("msn", {"msn.prior_exponent": 0.25}),
    ("msn-nn", VIT | {"msn-nn.support": "index", "msn-nn.top_k": 3}),
    ("nnclr", {"nnclr.positive": "view"}),
    ("nnclr", {"nnclr.positive": "view", "nnclr.target_momentum": 0.9}),
    ("nnclr", {"nnclr.positive": "oracle"}),
    ("nnclr", {"nnclr.target_momentum": 0.9}),
    ("nnclr", {"nnclr.top_k": 3}),
    ("nnclr", {"nnclr.soft_temperature": 0.1}),
    ("nnclr", {"nnclr.support": "random", "nnclr.queue_size": 64}),
    ("nnclr", {"nnclr.support": "fresh"}),
    ("nnclr", {"nnclr.predictor_width": 0}),
    ("nnclr", {"nnclr.small_views": 2}),
    ("nnclr", {"augment.crops_only": True}),
    ("nnclr", {"optimizer.name": "lars", "optimizer.learning_rate": 1.0}),
    ("nnclr", {"equivariance": 0.5}),
    ("msn", VIT | {"equivariance": 0.5}),
    ("swav", {"swav.small_views": 2}),
    ("dino", {"dino.small_views": 2}),
]
every_variant = pytest.mark.parametrize(
    ("method", "settings"),
    VARIANTS,
    ids=[" ".join([name, *(f"{k}={v}" for k, v in keys.items())]) for name, keys in VARIANTS],
)
