"""The few operations in which JAX and PyTorch differ. Importing this loads neither."""

from cvmc.backends.protocol import Backend, Tensor, backend_of

__all__ = ["Backend", "Tensor", "backend_of"]
