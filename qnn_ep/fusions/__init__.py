"""What `passes.fuse` looks for. Importing the package registers every pattern."""

from qnn_ep.fusions import activation, normalization

__all__ = ["activation", "normalization"]
