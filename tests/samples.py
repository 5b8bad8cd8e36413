"""Small generated images."""

import numpy as np
from PIL import Image

CLASSES = ("across", "checks", "down")


def stripes(kind, random, side=24):
    """A pattern of random phase and period, under random colours that say nothing of its class."""
    y, x = np.mgrid[:side, :side] * random.uniform(0.9, 1.3) + random.uniform(0, 6, (2, 1, 1))
    pattern = {"across": np.sin(y), "down": np.sin(x), "checks": np.sin(x) * np.sin(y)}[kind]
    pixels = random.uniform(90, 160, 3) + 70 * pattern[..., None]
    return (pixels + random.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8)


def write_classes(folder, *, count, seed):
    random = np.random.default_rng(seed)
    names = []
    for kind in CLASSES:
        (folder / kind).mkdir(parents=True)
        for number in range(count):
            names.append(f"{kind}/{kind}{number:02}.png")
            Image.fromarray(stripes(kind, random)).save(folder / names[-1])
    return names


WIDTH, HEIGHT, MARK = 192, 96, 14


def draw_marked(folder, count, seed, shades=(40, 200)):
    """Blotchy surfaces under uneven light. A third have a striped mark, whose centre is given."""
    random, centres = np.random.default_rng(seed), {}
    for number in range(count):
        coarse = Image.fromarray(random.integers(*shades, (3, 6, 3), np.uint8))
        pixels = np.array(coarse.resize((WIDTH, HEIGHT), Image.BICUBIC))
        name = f"{'good' if number % 3 else 'marked'}/{number:03}.png"
        if number % 3 == 0:
            x, y = random.integers(0, WIDTH - MARK), random.integers(0, HEIGHT - MARK)
            pixels[y : y + MARK, x : x + MARK] += np.uint8(50) * (np.arange(MARK) % 4 < 2)[:, None]
            centres[name] = (x + MARK / 2, y + MARK / 2)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name)
    return centres
