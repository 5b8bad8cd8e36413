"""Every family of encoders, on tiny random models of its class."""

import json
from dataclasses import replace
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from PIL import Image
from trainers import scrambled

import fewlabel
from fewlabel.errors import InputError
from fewlabel.features.extract import encoder_inputs
from fewlabel.models.architectures import load_encoder, named_spec
from fewlabel.models.bundle import Bundle, load_bundle, save_bundle
from fewlabel.models.encoder import LAST_PATCHES, PATCHES
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.models.timm_backbone import TimmBackbone, TimmSpec
from fewlabel.models.vit import ViT
from fewlabel.options import learning
from fewlabel.runtime.hardware import select_hardware

TOWER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = TOWER | {"intermediate_size": 40, "patch_size": 8, "image_size": 32}
TEXT = {"text_config": TOWER | {"intermediate_size": 8, "vocab_size": 8}}
STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 2, 1, 1]}
FAMILIES = {
    "ViT": ("ViTForImageClassification", VIT),
    "CLIP": ("CLIPModel", TEXT | {"vision_config": VIT}),
    "CLIP tower": ("CLIPVisionModelWithProjection", VIT | {"hidden_act": "gelu"}),
    "SigLIP": ("SiglipModel", TEXT | {"vision_config": VIT}),
    "SigLIP 2 NaFlex": ("Siglip2VisionModel", VIT | {"num_patches": 16}),
    "DINOv3": ("DINOv3ViTModel", VIT | {"num_register_tokens": 4}),
    "DINOv3 gated": (
        "DINOv3ViTModel",
        VIT
        | {"use_gated_mlp": True, "hidden_act": "silu", "query_bias": False, "value_bias": False},
    ),
    "DINOv3 ConvNeXt": ("DINOv3ConvNextModel", STAGES),
    "ConvNeXt": ("ConvNextForImageClassification", STAGES),
    "ConvNeXt V2": ("ConvNextV2Model", STAGES),
    "ResNet": ("ResNetForImageClassification", STAGES),
    "basic ResNet": ("ResNetModel", STAGES | {"layer_type": "basic"}),
}


def saved(family, folder, **changes):
    name, config = FAMILIES[family]
    kind = getattr(transformers, name)
    model = scrambled(kind(kind.config_class(**config | changes)))
    model.save_pretrained(folder)
    return model.base_model if "Classification" in name else getattr(model, "vision_model", model)


def their_features(family, model, images):
    if family == "ViT":
        return model(images, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    if family == "SigLIP 2 NaFlex":
        patches = images.unfold(2, 8, 8).unfold(3, 8, 8).permute(0, 2, 3, 4, 5, 1)
        grids = torch.tensor([patches.shape[1:3]] * len(images))
        patches = patches.flatten(3).flatten(1, 2)
        return model(patches, torch.ones(patches.shape[:2]), grids).pooler_output
    options = {"interpolate_pos_encoding": True} if "LIP" in family else {}
    return model(images, **options).pooler_output.flatten(1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_and_can_be_saved_and_tuned(family, tmp_path):
    theirs = saved(family, tmp_path)
    save_bundle(load_bundle(tmp_path), tmp_path / "run")
    encoder = load_bundle(tmp_path / "run").encoder.eval()
    assert isinstance(encoder, ViT) == (family == "ViT")
    for size in (32, 48):
        images = torch.randn(2, 3, size, size)
        found, expected = encoder(images), their_features(family, theirs, images)
        if "LIP" in family and size != 32:  # timm resizes positions with another filter
            assert torch.cosine_similarity(found, expected).min() > 0.99
        else:
            torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)
    output, layers = encoder.forward_intermediates(images)
    torch.testing.assert_close(output, found)
    assert len(layers) >= 2

    encoder.train().freeze(0.5)
    encoder(images, torch.tensor([[0, 3, 9], [1, 2, 20]])).square().sum().backward()
    stem, *_, last = encoder.stages()
    assert all(weight.grad is None for weight in stem)
    assert all(weight.grad is not None for weight in last)


def test_a_variant_that_computes_something_else_is_refused(tmp_path):
    saved("ViT", tmp_path, hidden_act="relu")
    with pytest.raises(InputError, match="hidden_act = 'relu'"):
        load_bundle(tmp_path)


def test_a_vit_of_timms_is_exported_at_another_size(tmp_path):
    saved("SigLIP", tmp_path)
    for kind in ("onnx", "timm"):
        result = fewlabel.export(tmp_path, tmp_path / kind, format=kind, image_size=24)
        assert result.difference < 1e-4
    assert (
        load_bundle(tmp_path / "timm").preprocessing
        == load_bundle(tmp_path).at_size(24).preprocessing
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 48, "width": 48}}),
        ("Siglip", {"size": {"height": 48, "width": 48}, "do_normalize": False}),
        ("CLIP", {"size": {"shortest_edge": 48}, "crop_size": 48}),
        ("Bit", {"size": {"shortest_edge": 64}, "crop_size": 48, "rescale_factor": 1 / 200}),
        ("ConvNext", {"size": {"shortest_edge": 48}, "crop_pct": 0.75, "image_std": 0.3}),
    ],
)
def test_images_are_prepared_as_by_the_models_own_processor(kind, settings, tmp_path):
    saved("ViT", tmp_path)
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    coarse = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    image = Image.fromarray(coarse).resize((192, 128), Image.Resampling.BICUBIC)
    image.save(path := tmp_path / "image.png")
    ((_, ours),) = encoder_inputs(load_bundle(tmp_path), {"": path}, select_hardware("cpu"), {})
    theirs = processor(image, return_tensors="pt").pixel_values
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().mean() < 0.02 * theirs.std()


@pytest.mark.parametrize("kind", ["timm", "transformers"])
@pytest.mark.parametrize("whole", [False, True])
def test_an_export_is_read_back_with_its_preprocessing(kind, whole, dinov2, tmp_path):
    own = Preprocessing(image_size=20, whole=whole, mean=(0.1, 0.2, 0.3), std=(0.4, 0.5, 0.6))
    save_bundle(replace(load_bundle(dinov2), preprocessing=own), tmp_path / "run")
    fewlabel.export(tmp_path / "run", tmp_path / "out", format=kind)
    assert load_bundle(tmp_path / "out").preprocessing == own


def test_a_damaged_processor_is_named(tmp_path):
    saved("ViT", tmp_path)
    for damage in ({"size": "large"}, {"image_std": 0}, {"image_mean": [0.5, 0.5]}):
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(damage))
        with pytest.raises(InputError, match=r"preprocessor_config\.json is damaged"):
            load_bundle(tmp_path)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_vit", {}),
        ("deit_tiny_distilled_patch16_224", {"depth": 1}),
        ("eva02_tiny_patch14_224", {"depth": 1, "patch_size": 16}),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 24, "depths": [2, 1, 1, 1]}),
    ],
)
def test_fixed_size_models_see_the_size_asked_for_unless_saved_earlier(name, arguments, tmp_path):
    spec = TimmSpec(name=name, arguments=arguments, any_size=True)
    save_bundle(Bundle(spec, spec.build(), Preprocessing(image_size=64)), tmp_path)
    images = torch.randn(1, 3, 64, 64)

    def size_seen():
        encoder, seen = load_bundle(tmp_path).encoder.eval(), []
        encoder.model.patch_embed.register_forward_pre_hook(lambda _, given: seen.extend(given))
        encoder(images)
        return seen[0].shape[-1]

    assert size_seen() == 64
    description = json.loads((tmp_path / "model.json").read_text())
    del description["encoder"]["any_size"]
    (tmp_path / "model.json").write_text(json.dumps(description | {"format_version": 3}))
    assert size_seen() == timm.get_pretrained_cfg(name).input_size[-1]


def test_a_gated_model_says_how_to_log_in(cli, data, tmp_path, monkeypatch):
    refusal = GatedRepoError("401", response=Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=refusal))
    outcome = cli("embed", "someone/gated", data / "test", "--out", tmp_path / "out.npz")
    said = " ".join(outcome.err.split())
    assert outcome.status == 2 and "hf auth login" in said
    assert "huggingface.co/someone/gated" in said


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "someone/other"])
def test_cached_weights_load_without_a_network(name, dinov2, monkeypatch, capsys):
    def cached(_, filename, revision=None):
        return str(dinov2 / filename) if (dinov2 / filename).exists() else None

    download = Mock(side_effect=LocalEntryNotFoundError("offline"))
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert load_bundle(name).preprocessing == Preprocessing(image_size=32)
    is_warned = "could not be fetched" in " ".join(capsys.readouterr().err.split())
    assert is_warned == download.called == (name == "someone/other")


@pytest.mark.parametrize("name", ["runs/cast", "rnus/cats", "runs/other"])
def test_a_mistyped_run_is_not_looked_for_on_the_hub(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "cats").mkdir(parents=True)
    (tmp_path / "runs" / "cats" / "model.json").touch()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download := Mock())
    with pytest.raises(fewlabel.InputError, match="does not exist") as refusal:
        load_bundle(name)
    assert ("mean runs/cats" in str(refusal.value)) == (name != "runs/other")
    assert not download.called


@pytest.mark.parametrize(
    "name", [learning.DEFAULT_START, learning.COMPANION, learning.DEFAULT_STUDENT]
)
def test_a_default_model_is_fetched_at_one_commit(name, dinov2, tmp_path, monkeypatch):
    def download(_, filename, revision):
        revisions.add(revision)
        return dinov2 / filename

    revisions = set()
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).parent.mkdir()  # which does not make it a mistyped path
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", Mock(return_value=None))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    load_bundle(name)
    assert [len(each) for each in revisions] == [40]


def test_our_resnet_gives_the_layers_and_stages_of_timms():
    spec = TimmSpec(name="resnet18", channels=2)
    theirs, images = scrambled(TimmBackbone(spec)), torch.randn(2, 2, 40, 40)
    ours = load_encoder(spec, theirs.state_dict(), source="timm").eval()
    assert not isinstance(ours, TimmBackbone)
    with torch.no_grad():
        found, expected = (each.forward_intermediates(images) for each in (ours, theirs))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(ours.stages(), theirs.stages())


def outputs_of(encoder, names, images):
    found = []
    hooks = [
        encoder.get_submodule(name).register_forward_hook(lambda *call: found.append(call[-1]))
        for name in names
    ]
    output = encoder(images)
    for hook in hooks:
        hook.remove()
    return output, found


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        (named_spec("convnet", image_size=32), [f"blocks.{n}" for n in range(4)]),
        (TimmSpec(name="test_resnet"), [f"model.layer{n}" for n in (1, 2, 3, 4)]),
        (TimmSpec(name="test_convnext"), [f"model.stages.{n}" for n in range(4)]),
        (TimmSpec(name="test_vit"), [f"model.blocks.{n}" for n in (1, 2, 3, 4, 5)]),
    ],
)
def test_layers_are_the_means_of_stages_or_tokens(spec, names):
    encoder, images = scrambled(spec.build()), torch.randn(2, 3, 32, 32, requires_grad=True)
    expected, inside = outputs_of(encoder, names, images)
    output, layers = encoder.forward_intermediates(images)
    torch.testing.assert_close(output, expected)
    for patches in (PATCHES, LAST_PATCHES):
        assert (layers.pop(patches, None) is not None) == encoder.gives_patches
    assert list(layers) == encoder.layers
    for mean, values in zip(layers.values(), inside, strict=True):
        if values.ndim == 3:
            values = F.layer_norm(values[:, 1:], values.shape[-1:]).mT
        torch.testing.assert_close(mean, values.flatten(2).mean(dim=2))
        assert mean.requires_grad
