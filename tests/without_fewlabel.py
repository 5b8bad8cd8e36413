"""Open exports as their users would, where fewlabel cannot be imported, and save what they give.

python without_fewlabel.py IMAGE OUT.json EXPORT ...
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
import transformers
from PIL import Image

sys.modules["fewlabel"] = None


def prepared(image, rules):
    """By the export's own description."""
    edge = min(image.size) * rules["crop_fraction"]
    left, top = (image.width - edge) / 2, (image.height - edge) / 2
    square = image.resize(
        [rules["image_size"]] * 2, Image.BICUBIC, (left, top, left + edge, top + edge)
    )
    return np.asarray(square, np.float32).transpose(2, 0, 1)[None].repeat(5, axis=0) / 255


def outputs(path, image):
    if path.is_file():
        session = onnxruntime.InferenceSession(path)
        rules = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
        return rules["classes"], *session.run(None, {"images": prepared(image, rules)})[:2]
    config = json.loads((path / "config.json").read_text())
    rules = config["fewlabel"]
    mean, std = torch.tensor([rules["mean"], rules["std"]])[..., None, None]
    inputs = (torch.from_numpy(prepared(image, rules)) - mean) / std
    if "architecture" in config:
        model = timm.create_model(f"local-dir:{path}", pretrained=True).eval()
        classes, logits = model.pretrained_cfg["label_names"], model(inputs)
        features = timm.create_model(f"local-dir:{path}", pretrained=True, num_classes=0).eval()(
            inputs
        )
    else:
        model, found = transformers.AutoModelForImageClassification.from_pretrained(
            path, output_loading_info=True
        )
        assert not any(found.values()), found
        processed = transformers.AutoImageProcessor.from_pretrained(path)(
            image, return_tensors="pt"
        )
        assert processed["pixel_values"].shape[1:] == inputs.shape[1:]
        classes, logits = list(model.config.id2label.values()), model(inputs).logits
        features = transformers.AutoModel.from_pretrained(path)(inputs).pooler_output
    lengths = (features - torch.tensor(rules["centre"])).norm(dim=1, keepdim=True)
    return classes, (logits / lengths).softmax(dim=1), features


if __name__ == "__main__":
    image, results = Image.open(sys.argv[1]).convert("RGB"), {}
    for name in sys.argv[3:]:
        classes, probabilities, features = outputs(Path(name), image)
        results[name] = [classes, probabilities[-1].tolist(), features[-1].tolist()]
    Path(sys.argv[2]).write_text(json.dumps(results))
