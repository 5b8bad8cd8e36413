import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode
from trainers import scrambled

from fewlabel.errors import InputError
from fewlabel.models.architectures import named_spec
from fewlabel.models.bundle import load_bundle, save_bundle
from fewlabel.models.vit import ViT


def built(name):
    return scrambled(named_spec(name, image_size=32).build())


@pytest.mark.parametrize("family", ["Dinov2", "Dinov2WithRegisters"])
def test_vit_matches_transformers(family, tmp_path):
    config = getattr(transformers, f"{family}Config")(
        hidden_size=48, num_hidden_layers=3, num_attention_heads=3, patch_size=14, image_size=518
    )
    theirs = scrambled(getattr(transformers, f"{family}Model")(config))
    theirs.save_pretrained(tmp_path)
    bundle = load_bundle(tmp_path)
    assert bundle.image_size == 224
    for shape in [(224, 224), (56, 56), (56, 84)]:
        images = torch.randn(2, 3, *shape)
        expected = theirs(images).pooler_output
        torch.testing.assert_close(bundle.encoder(images), expected, atol=2e-5, rtol=0)


SMALL_VIT = {"depth": 2, "embed_dim": 48, "num_heads": 3, "img_size": 112}


@pytest.mark.parametrize(
    ("name", "arguments", "ours"),
    [
        ("vit_tiny_patch16_224", SMALL_VIT, True),
        ("vit_small_patch14_reg4_dinov2", SMALL_VIT, True),
        ("vit_base_patch16_clip_224", SMALL_VIT | {"img_size": 224}, False),
        ("resnet10t", {}, False),
        ("resnet18", {}, False),
        ("mobilenetv3_small_050", {}, False),
    ],
)
def test_timm_models_load_and_save(name, arguments, ours, tmp_path):
    theirs = scrambled(timm.create_model(name, num_classes=7, **arguments))
    timm.models._hub.save_for_hf(theirs, tmp_path, model_args=arguments, safe_serialization=True)
    save_bundle(load_bundle(tmp_path), tmp_path / "run")
    bundle = load_bundle(tmp_path / "run")
    images = torch.randn(2, 3, *[arguments.get("img_size", 64)] * 2)
    expected = theirs.forward_head(theirs.forward_features(images), pre_logits=True)
    torch.testing.assert_close(bundle.encoder.eval()(images), expected, atol=1e-4, rtol=1e-4)
    assert isinstance(bundle.encoder, ViT) == ours
    assert bundle.encoder.width == expected.shape[1]
    assert bundle.preprocessing.mean == theirs.pretrained_cfg["mean"]


def test_dropping_patches_equals_removing_tokens_in_timm():
    ours = built("vit-mini/8")
    theirs = timm.models.VisionTransformer(
        32, 8, num_classes=0, embed_dim=128, depth=4, num_heads=4
    ).eval()
    theirs.load_state_dict(ours.state_dict())
    images, keep = torch.randn(2, 3, 32, 32), torch.tensor([[3, 0, 9], [15, 4, 5]])
    tokens = theirs._pos_embed(theirs.patch_embed(images))
    kept = torch.stack([tokens[row, [0, *(keep[row] + 1)]] for row in range(2)])
    expected = theirs.norm(theirs.blocks(kept))[:, 0]
    torch.testing.assert_close(ours(images, keep), expected, atol=1e-4, rtol=0)


def test_dropped_patches_cost_nothing():
    encoder = built("vit-mini/8")

    def operations(size, keep=None):
        with FlopCounterMode(display=False) as counter:
            encoder(torch.randn(1, 3, size, size), keep)
        return counter.get_total_flops()

    assert operations(32, torch.tensor([[1, 5, 7, 8]])) == operations(16) < operations(32) / 3


def test_bfloat16_attention_agrees_with_float32():
    encoder, images = built("vit-mini/8"), torch.randn(2, 3, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        rough = encoder(images)
    assert torch.cosine_similarity(rough, encoder(images)).min() > 0.995


def test_a_convnet_sees_only_kept_cells():
    encoder, images = built("convnet"), torch.randn(1, 3, 32, 32)
    visible = torch.zeros_like(images)
    visible[..., 4:8, 8:12] = images[..., 4:8, 8:12]
    torch.testing.assert_close(encoder(images, torch.tensor([[10]])), encoder(visible))


@pytest.mark.parametrize(
    ("name", "frozen", "trained"),
    [
        (
            "vit-mini/8",
            ["pos_embed", "blocks.1.mlp.fc2.bias"],
            ["blocks.2.norm1.bias", "norm.bias"],
        ),
        (
            "resnet18",
            ["model.conv1.weight", "model.layer2.1.bn2.bias"],
            ["model.layer3.0.bn1.bias"],
        ),
    ],
)
def test_freezing_takes_the_early_half(name, frozen, trained):
    encoder = built(name)
    encoder.freeze(0.5)
    assert not any(encoder.get_parameter(name).requires_grad for name in frozen)
    assert all(encoder.get_parameter(name).requires_grad for name in trained)


@pytest.mark.parametrize("suffix", ["safetensors", "pth"])
def test_a_bare_weights_file_loads(suffix, tmp_path):
    spec = named_spec("vit-tiny/8", image_size=16).model_copy(update={"depth": 2})
    encoder, path = scrambled(ViT(spec)), tmp_path / f"weights.{suffix}"
    (save_file if suffix == "safetensors" else torch.save)(encoder.state_dict(), path)
    images = torch.randn(1, 3, 16, 16)
    torch.testing.assert_close(load_bundle(path).encoder(images), encoder(images))


def test_missing_weights_are_an_error(dinov2, tmp_path):
    weights = load_file(dinov2 / "model.safetensors")
    del weights["layernorm.bias"]
    save_file(weights, tmp_path / "cut.safetensors")
    with pytest.raises(InputError, match=r"norm\.bias"):
        load_bundle(tmp_path / "cut.safetensors")


def test_a_file_with_objects_is_refused(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "module.pth")
    with pytest.raises(InputError, match="more than tensors"):
        load_bundle(tmp_path / "module.pth")
