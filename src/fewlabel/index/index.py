"""The index: all that a collection teaches without labels. Any labels can then be fitted on it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fewlabel.classify.space import Space
from fewlabel.data.images.origins import Images
from fewlabel.features.extract import Features
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import Bundle
from fewlabel.runtime.process_group import on_first


@dataclass(frozen=True)
class Index:
    """A model's features are its spaces side by side. Embeddings give one space, and no encoder."""

    model: Bundle  # the encoders with their whitening
    names: list[str]  # of the images that were read: an even sample, if not all
    spaces: list[Space]  # each with a row for each of `names`
    store: FeatureStore  # for other images

    @classmethod
    def of(cls, model: Bundle, found: Features, store: FeatureStore) -> "Index":
        parts = found.features.split(model.encoder.voting_widths, dim=1)
        spaces = [on_first(Space.of)(part.contiguous()) for part in parts]
        return cls(model, found.names, spaces, store)

    @cached_property
    def features(self) -> Tensor:
        return torch.cat([space.rows for space in self.spaces], dim=1)

    @cached_property
    def rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.names)}

    def read(self, images: Images) -> Features:
        """The features of the readable images, in order, whether or not the index has them."""
        found = self.store.read(self.model, self.lacking(images), may_be_empty=True).by_name()
        found |= {name: self.features[self.rows[name]] for name in images if name in self.rows}
        names = [name for name in images if name in found]
        rows = [found[name] for name in names]
        return Features(names, torch.stack(rows) if rows else self.features[:0])

    def lacking(self, images: Images) -> Images:
        return {name: origin for name, origin in images.items() if name not in self.rows}

    def spaces_starting_with(self, found: Features) -> list[Space]:
        """The spaces with these images' rows first. Those that the index lacks are added."""
        new = {name: at for at, name in enumerate(found.names) if name not in self.rows}
        rows = self.rows | {name: len(self.rows) + at for at, name in enumerate(new)}
        first = [rows[name] for name in found.names]
        more = found.features[[*new.values()]].split(self.model.encoder.voting_widths, dim=1)
        pairs = zip(self.spaces, more, strict=True)
        return [space.extended(own).starting_with(first) for space, own in pairs]
