import colorsys

import pytest
import torch
import torchvision.transforms.v2 as T
import torchvision.transforms.v2.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from sklearn.datasets import load_sample_image

from fewlabel.augment.colour import colour_maps, recolour
from fewlabel.augment.geometry import blur_matrices, box_chances, crop_boxes, resize_matrices
from fewlabel.augment.masks import random_keep
from fewlabel.augment.views import Augmentation, ViewSpec, draw_views

BICUBIC = T.InterpolationMode.BICUBIC
NOTHING = {"crop_area": (1, 1), "horizontal_flip": 0, "jitter": 0, "grey": 0, "blur": 0}


def seeded():
    return torch.Generator().manual_seed(0)


def photo(name="china.jpg"):
    image = torch.tensor(load_sample_image(name)).permute(2, 0, 1) / 255
    return TF.resize(TF.center_crop(image, 400), 48)


def make_views(images, shapes, spec):
    (draw,) = draw_views([spec], len(images), seeded())
    return draw.render(images, shapes, torch.arange(len(images)))


def views_of(image, count, size, **settings):
    spec = ViewSpec(size, Augmentation(**settings))
    shapes = torch.tensor([image.shape[1:]] * count)
    return make_views(image.expand(count, -1, -1, -1), shapes, spec)


def distance(ours, theirs):
    """The largest gap between two distribution functions; about 0.04 by chance at n = 1500."""
    return ks_2samp(ours, theirs).statistic


@pytest.mark.parametrize("size", [8, 20, 70])
@pytest.mark.parametrize("flipped", [False, True])
def test_resizing_equals_torchvision(size, flipped):
    image = photo()
    rows, columns = (
        resize_matrices(torch.tensor([span]) / 48, torch.tensor([flip]), source=48, size=size)
        for span, flip in (([5, 30], False), ([11, 37], flipped))
    )
    expected = TF.resized_crop(image, 5, 11, 30, 37, [size, size], BICUBIC, antialias=True)
    expected = TF.horizontal_flip(expected) if flipped else expected
    torch.testing.assert_close(rows @ image @ columns.mT, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("sigma", [0.1, 0.7, 2.0])
def test_blur_equals_torchvision(sigma):
    blur = blur_matrices(torch.tensor([sigma]), size=48)
    expected = TF.gaussian_blur(photo(), 23, sigma)
    torch.testing.assert_close(blur @ photo() @ blur.mT, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", [(64, 64), (240, 320), (40, 300)])
@pytest.mark.parametrize("area", [(0.3, 1.0), (0.05, 0.3)])
def test_crops_are_distributed_as_torchvision(shape, area):
    torch.manual_seed(0)
    image, crop = torch.empty(1, *shape), T.RandomResizedCrop(8, area)
    boxes = [crop.make_params([image]) for _ in range(1500)]
    ours = crop_boxes(torch.tensor([shape] * 1500), area, box_chances(1500, seeded()))
    ours *= torch.tensor(shape)[:, None]
    for column, key in zip(
        ours.round().flatten(1).T, ("top", "height", "left", "width"), strict=True
    ):
        assert distance(column, [box[key] for box in boxes]) < 0.07


def test_colour_equals_torchvision_where_nothing_clips():
    image = 0.3 + 0.3 * photo()
    expected = TF.adjust_saturation(TF.adjust_contrast(TF.adjust_brightness(image, 1.2), 0.7), 1.3)
    maps = colour_maps(torch.tensor([[1.2, 0.7, 1.3, 0]] * 2), torch.tensor([False, True]))
    colour, grey = recolour(torch.stack([image, image]), maps)
    torch.testing.assert_close(colour, expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(grey, TF.rgb_to_grayscale(expected, 3), atol=2e-4, rtol=0)


def turned(image, turn):
    maps = colour_maps(torch.tensor([[1, 1, 1, turn]]), torch.tensor([False]))
    return recolour(image[None], maps)[0]


def test_a_third_of_a_turn_of_hue_equals_torchvision():
    image = photo("flower.jpg")
    torch.testing.assert_close(turned(image, 1 / 3), TF.adjust_hue(image, 1 / 3), atol=1e-5, rtol=0)


@pytest.mark.parametrize("turn", [-0.1, 0.05, 0.1])
def test_smaller_turns_move_hsv_hue_by_as_much(turn):
    hues = torch.arange(60) / 60
    wheel = torch.tensor([colorsys.hsv_to_rgb(hue, 0.5, 0.7) for hue in hues.tolist()])
    pixels = turned(wheel.T[..., None], turn)[..., 0].T.tolist()
    moved = torch.tensor([colorsys.rgb_to_hsv(*pixel)[0] for pixel in pixels]) - hues
    assert ((moved - turn + 0.5) % 1 - 0.5).abs().max() < 0.007


@pytest.mark.parametrize("name", ["china.jpg", "flower.jpg"])
def test_whole_views_are_distributed_as_torchvision(name):
    torch.manual_seed(0)
    image = photo(name)
    pipeline = T.Compose(
        [
            T.RandomResizedCrop(24, (0.3, 1), interpolation=BICUBIC),
            T.RandomHorizontalFlip(),
            T.Lambda(lambda view: view.clamp(0, 1)),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([T.GaussianBlur(13, (0.1, 2))], 0.5),
        ]
    )

    def statistics(views):
        return {
            "brightness": views.mean((1, 2, 3)),
            "contrast": views.mean(1).std((1, 2)),
            "colour": views.std(1).mean((1, 2)).round(decimals=4),
            "red over green": (views[:, 0] - views[:, 1]).mean((1, 2)).round(decimals=4),
            "sharpness": views.diff(dim=3).abs().mean((1, 2, 3)),
            "left over right": (views[..., :12] - views[..., 12:]).mean((1, 2, 3)),
        }

    ours = statistics(views_of(image, 1500, 24))
    theirs = statistics(torch.stack([pipeline(image) for _ in range(1500)]))
    gaps = {key: distance(ours[key], theirs[key]) for key in ours}
    assert max(gaps.values()) < 0.1, gaps


def test_switched_off_changes_nothing_and_each_switch_acts():
    image = photo()
    for change, expected in [
        ({}, image),
        ({"vertical_flip": 1}, image.flip(1)),
        ({"transpose": 1}, image.mT),
        ({"solarize": 1}, TF.solarize(image, 0.5)),
    ]:
        view = views_of(image, 1, 48, **(NOTHING | change))[0]
        torch.testing.assert_close(view, expected, atol=1e-4, rtol=0)


def test_several_views_are_view_major():
    images = torch.tensor([0.2, 0.8]).view(2, 1, 1, 1).expand(2, 3, 8, 8)
    spec = ViewSpec(4, Augmentation(**NOTHING), count=3)
    views = make_views(images, torch.full((2, 2), 8), spec)
    torch.testing.assert_close(views.mean((1, 2, 3)), torch.tensor([0.2, 0.8] * 3))


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(1, 40))
def test_any_shape_gives_views_of_the_image(height, width, source):
    images = torch.full((4, 3, source, source), 0.25)
    spec = ViewSpec(8, Augmentation(crop_area=(0.05, 1), jitter=0))
    views = make_views(images, torch.tensor([[height, width]] * 4), spec)
    torch.testing.assert_close(views, torch.full_like(views, 0.25))


@pytest.mark.parametrize(("patches", "ratio", "kept"), [(196, 0.15, 166), (100, 0.9, 10)])
def test_each_image_keeps_its_own_patches(patches, ratio, kept):
    keep = random_keep(4, patches, ratio, seeded()).tolist()
    assert [len(set(row)) for row in keep] == [kept] * 4
    assert len({frozenset(row) for row in keep}) == 4
