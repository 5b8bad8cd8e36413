"""SimCLR (Chen et al. 2020, arXiv 2002.05709), as a setting of NNCLR.

Each view is its own positive, there is no predictor, and both views of the other images are
negatives.
"""

from pydantic import PositiveFloat

from fewlabel.methods.base import Method, Setup, Widths
from fewlabel.methods.crops import TwoViewSettings
from fewlabel.methods.nnclr import NNCLRSettings
from fewlabel.models.encoder import Encoder
from fewlabel.runtime.config import Fraction


class SimCLRSettings(TwoViewSettings):
    name = "simclr"

    projector: Widths = (2048, 128)
    temperature: PositiveFloat = 0.1
    second_view_blur: Fraction = 0.5
    second_view_solarize: Fraction = 0.0

    def build(self, encoder: Encoder, setup: Setup) -> Method:
        return NNCLRSettings(
            positive="view",
            predictor_width=0,
            same_view_negatives=True,
            column_term=False,  # the rows of the swapped views are the same terms
            **self.model_dump(),
        ).build(encoder, setup)
