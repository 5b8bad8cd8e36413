"""MSN's masked anchors, with NNCLR's neighbours as their targets. It is in neither paper.

The target network's projection of an image is swapped for its nearest neighbour among earlier
ones, so that an anchor predicts the prototypes of another image that looks like its own.
"""

from pydantic import PositiveInt
from torch import Tensor

from fewlabel.methods.base import Method, Setup
from fewlabel.methods.batch import Batch
from fewlabel.methods.msn import MSN, MSNSettings
from fewlabel.methods.support import SupportSet, queue_size
from fewlabel.models.encoder import Encoder


class MSNNNSettings(MSNSettings):
    name = "msn-nn"

    queue_size: PositiveInt | None = None  # a quarter of the images, up to max_queue_size
    max_queue_size: PositiveInt = 98_304

    def build(self, encoder: Encoder, setup: Setup) -> Method:
        return MSNNN(self, encoder, setup)


class MSNNN(MSN):
    def __init__(self, settings: MSNNNSettings, encoder: Encoder, setup: Setup) -> None:
        super().__init__(settings, encoder, setup)
        size = queue_size(
            settings.queue_size, settings.max_queue_size, setup, option="msn-nn.queue_size"
        )
        self.support = SupportSet(size, settings.head[-1])

    def to_predict(self, projections: Tensor, batch: Batch) -> Tensor:
        self._newest = (projections, batch.labels)
        return self.support.neighbours(
            projections, batch.generator, processes=batch.processes
        ).vectors

    def after_step(self, progress: float) -> None:
        super().after_step(progress)
        self.support.push(*self._newest)

    def describe(self) -> str:
        return f"{super().describe()}, queue of {len(self.support):,}"
