"""A folder that `timm.create_model("local-dir:PATH", pretrained=True)` opens."""

import json
from pathlib import Path
from typing import Any

import timm
from torch import Tensor

from fewlabel.errors import InputError
from fewlabel.exporting.shared import (
    at_fixed_size,
    description,
    difference,
    head_difference,
    linear_head,
    trial_images,
)
from fewlabel.models.bundle import Bundle
from fewlabel.models.convnet import TimmBackbone, TimmSpec
from fewlabel.models.vit import ViT
from fewlabel.runtime.files import write_tensors

# Any of timm's plain ViTs will do, since the arguments replace all its sizes.
_VIT = "vit_small_patch16_224"


def write(bundle: Bundle, folder: Path) -> float:
    encoder, classifier, spec = at_fixed_size(bundle), bundle.classifier, bundle.spec
    if isinstance(encoder, ViT):
        name, (arguments, weights) = _VIT, _as_timm_vit(encoder)
    elif isinstance(spec, TimmSpec) and isinstance(encoder, TimmBackbone) and not spec.small_stem:
        if encoder.only_size and encoder.only_size[0] != bundle.image_size:
            raise InputError(
                f"timm's {spec.name} takes only {encoder.only_size[0]} px. Give that as "
                "--image-size, or use --format onnx."
            )
        name, arguments, weights = spec.name, spec.arguments, encoder.model.state_dict()
    else:
        raise InputError("timm does not have this model's architecture. Use --format onnx.")
    classes = list(classifier.classes) if classifier else []
    arguments = arguments | {"in_chans": encoder.channels, "num_classes": len(classes)}
    model = timm.create_model(name, **arguments)
    if classifier:
        head = model.pretrained_cfg["classifier"]
        weight, bias = linear_head(classifier)
        shape = model.state_dict().get(f"{head}.weight", weight).shape  # some are convolutions
        weights = weights | {f"{head}.weight": weight.view(shape), f"{head}.bias": bias}
    if weights.keys() != model.state_dict().keys():
        raise InputError(f"timm's {name} has no plain linear head. Use --format onnx.")
    mean, std = bundle.preprocessing.statistics
    config = {
        "architecture": name,
        "num_classes": len(classes),
        "label_names": classes,
        "model_args": arguments,
        "pretrained_cfg": {
            "input_size": [encoder.channels, bundle.image_size, bundle.image_size],
            "fixed_input_size": model.pretrained_cfg.get("fixed_input_size", False),
            "interpolation": "bicubic",
            "crop_pct": bundle.preprocessing.crop_fraction,
            "mean": mean,
            "std": std,
            "num_classes": len(classes),
            "classifier": model.pretrained_cfg["classifier"],
        },
        "fewlabel": description(bundle) | {"centre": classifier and classifier.mean.tolist()},
    }
    write_tensors(folder / "model.safetensors", {n: w.contiguous() for n, w in weights.items()})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return _check(bundle, timm.create_model(f"local-dir:{folder}", pretrained=True).eval())


def _as_timm_vit(vit: ViT) -> tuple[dict[str, Any], dict[str, Tensor]]:
    spec, weights = vit.spec, vit.state_dict()
    if spec.norm_eps != 1e-6:
        raise InputError(
            "A timm config cannot state this ViT's norm. Use --format transformers or onnx."
        )
    # Registers have no position, and timm can leave out theirs only with the class token's.
    weights["cls_token"] = weights["cls_token"] + weights["pos_embed"][:, :1]
    weights["pos_embed"] = weights["pos_embed"][:, 1:]
    arguments = {
        "img_size": spec.grid * spec.patch_size,
        "patch_size": spec.patch_size,
        "embed_dim": spec.width,
        "depth": spec.depth,
        "num_heads": spec.heads,
        "mlp_ratio": spec.mlp_width / spec.width,
        "init_values": 1.0 if spec.layer_scale else None,
        "reg_tokens": spec.registers,
        "no_embed_class": True,
    }
    return arguments, weights


def _check(bundle: Bundle, model: Any) -> float:
    """A ViT refuses other sizes than its own, and the others must agree at them."""
    fixed = model.pretrained_cfg.get("fixed_input_size")
    gaps = []
    for count, size in ((1, None), (3, None if fixed else bundle.image_size + 32)):
        images = bundle.preprocessing.normalise(trial_images(bundle, count, size))
        features, hidden = bundle.encoder(images), model.forward_features(images)
        gaps.append(difference(model.forward_head(hidden, pre_logits=True), features))
        if bundle.classifier:
            gaps.append(head_difference(model.forward_head(hidden), features, bundle.classifier))
    return max(gaps)
