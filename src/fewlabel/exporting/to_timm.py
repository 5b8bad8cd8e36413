"""A folder that `timm.create_model("local-dir:PATH", pretrained=True)` opens."""

import json
from pathlib import Path
from typing import Any

import timm
import torch.nn.functional as F

from fewlabel.errors import InputError
from fewlabel.exporting import shared
from fewlabel.models.bundle import Bundle
from fewlabel.models.public import read_tensors
from fewlabel.runtime.files import write_tensors


def require_supported(bundle: Bundle) -> None:
    bundle.encoder.to_timm(bundle.image_size)


def write(bundle: Bundle, folder: Path) -> float:
    encoder, classifier = bundle.encoder, bundle.classifier
    plain = encoder.to_timm(bundle.image_size)
    name, arguments, weights = plain.name, plain.arguments, plain.weights
    classes = list(classifier.classes) if classifier else []
    arguments = arguments | {"in_chans": encoder.channels, "num_classes": len(classes)}
    model = timm.create_model(name, **arguments)
    # timm's features may go on after ours, with zeros.
    width = getattr(model, "head_hidden_size", None) or model.num_features
    padding = (0, width - encoder.width)
    if classifier:
        head = model.pretrained_cfg["classifier"]
        weight, bias = shared.linear_head(classifier)
        weight = F.pad(weight, padding)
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
            "crop_pct": bundle.preprocessing.crop or 1.0,
            "crop_mode": "squash" if bundle.preprocessing.whole else "center",
            "mean": mean,
            "std": std,
            "num_classes": len(classes),
            "classifier": model.pretrained_cfg["classifier"],
        },
        "fewlabel": shared.description(bundle)
        | {"centre": classifier and F.pad(classifier.mean, padding).tolist()},
    }
    write_tensors(folder / "model.safetensors", {n: w.contiguous() for n, w in weights.items()})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    exported = timm.create_model(f"local-dir:{folder}")
    # Not pretrained=True: older timm gives the file to torch.load, and older PyTorch refuses it.
    exported.load_state_dict(read_tensors(folder / "model.safetensors"))
    return _check(bundle, exported.eval(), padding)


def _check(bundle: Bundle, model: Any, padding: tuple[int, int]) -> float:
    """A ViT refuses other sizes than its own, and the others must agree at them."""
    fixed = model.pretrained_cfg.get("fixed_input_size")
    gaps = []
    for count, size in ((1, None), (3, None if fixed else bundle.image_size + 32)):
        images = bundle.preprocessing.normalise(shared.trial_images(bundle, count, size))
        features, hidden = bundle.encoder(images), model.forward_features(images)
        exported = model.forward_head(hidden, pre_logits=True)
        gaps.append(shared.difference(exported, F.pad(features, padding)))
        if bundle.classifier:
            gaps.append(
                shared.head_difference(model.forward_head(hidden), features, bundle.classifier)
            )
    return max(gaps)
