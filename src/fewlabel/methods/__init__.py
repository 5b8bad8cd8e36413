"""Self-supervised methods, a file each."""

from fewlabel.methods.base import MethodSettings
from fewlabel.methods.byol import BYOLSettings
from fewlabel.methods.dino import DINOSettings
from fewlabel.methods.ibot import IBOTSettings
from fewlabel.methods.mae import MAESettings
from fewlabel.methods.moco import MoCoSettings
from fewlabel.methods.msn import MSNSettings
from fewlabel.methods.msn_nn import MSNNNSettings
from fewlabel.methods.nnclr import NNCLRSettings
from fewlabel.methods.simclr import SimCLRSettings
from fewlabel.methods.swav import SwAVSettings

METHODS: dict[str, type[MethodSettings]] = {
    settings.name: settings
    for settings in (
        MSNSettings,
        NNCLRSettings,
        MSNNNSettings,
        SimCLRSettings,
        MoCoSettings,
        BYOLSettings,
        SwAVSettings,
        DINOSettings,
        MAESettings,
        IBOTSettings,
    )
}
