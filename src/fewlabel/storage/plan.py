"""The sizes and counts that a run's stages keep to. With the seed, they fix the model."""

from fewlabel.runtime.config import Settings


class TuningPlan(Settings):
    """Adapting an encoder, or training one from random weights."""

    image_size: int
    cached_side: int
    image_count: int  # how many of the images are decoded and learnt from
    batch_size: int
    steps: int


class ReadingPlan(Settings):
    """Reading the encoders' layers, for the first images of the seeded order and for views."""

    image_size: int  # the longer edge
    image_count: int
    view_count: int
    # Whose patches the layout is set up on, and whose the patterns are learnt from.
    layout_images: int = 0
    pattern_images: int = 0
    larger_encoder: bool = False  # whether it joins the default ones
    # The time for it, while the counts are only upper limits. None once they are final.
    seconds: float | None = None
