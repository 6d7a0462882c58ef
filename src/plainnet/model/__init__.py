"""A network with its classes and preprocessing, and the file that holds them."""

from plainnet.model.model import Model, load

__all__ = ["Model", "load"]
