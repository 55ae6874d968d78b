"""The few operations in which JAX and PyTorch differ. Importing this loads neither."""

from cvmc.backends.protocol import Backend, Key, Tensor, Tree, backend_of

__all__ = ["Backend", "Key", "Tensor", "Tree", "backend_of"]
