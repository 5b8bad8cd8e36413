"""Self-supervised methods, a file each."""

from fewlabel.methods.base import MethodSettings
from fewlabel.methods.msn import MSNSettings
from fewlabel.methods.nnclr import NNCLRSettings

METHODS: dict[str, type[MethodSettings]] = {"msn": MSNSettings, "nnclr": NNCLRSettings}
