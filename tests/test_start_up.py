"""One answer takes little longer than importing PyTorch."""

import torch
from processes import ended, started

from fewlabel.models.bundle import Bundle, save_bundle
from fewlabel.models.classifier import Classifier
from fewlabel.models.joined import JoinedSpec
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.models.timm_backbone import TimmSpec
from fewlabel.models.vit import named_vit

# Each takes from a tenth of a second to several.
HEAVY = {
    "faiss", "fewlabel.index", "fewlabel.tasks", "flask", "huggingface_hub", "jinja2", "matplotlib",
    "openpyxl", "pandas", "scipy.sparse", "scipy.special", "sklearn", "sympy", "timm",
    "torch._dynamo", "torchvision",
}  # fmt: skip


def test_predict_imports_nothing_heavy_for_the_default_kind_of_model(data, tmp_path):
    companion = {"kind": "remixed", "mix": torch.eye(3).tolist(), "shift": [0] * 3}
    members = [named_vit("vit-mini/8", 16, 3), companion | {"encoder": TimmSpec(name="resnet18")}]
    shapes = [
        {"output": 128, "layers": [128] * 12, "whitened": 4},
        {"output": 512, "layers": [64, 128, 256, 512], "whitened": 4},
    ]
    spec = JoinedSpec(
        ensemble={"members": members}, representation={"encoders": shapes, "whitened": 4}
    )
    encoder = spec.build()
    classifier = Classifier(("a", "b"), torch.zeros(encoder.width), torch.eye(2, encoder.width))
    save_bundle(Bundle(spec, encoder, Preprocessing(image_size=32), classifier), tmp_path)
    words = ["predict", tmp_path, data / "test" / "down" / "down00.png"]
    with started(["-X", "importtime", "-m", "fewlabel", *words]) as (process,):
        status, out, err = ended(process)
    assert status == 0 and "sure" in out, err
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert "torch" in imported and not imported & HEAVY
