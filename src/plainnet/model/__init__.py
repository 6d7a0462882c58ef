"""A network with its classes and preprocessing, and the files that hold them."""

from plainnet.model.loading import load
from plainnet.model.model import Model

__all__ = ["Model", "load"]
