"""What `passes.legalize` applies. Importing the package registers every rule, in this order."""

from qnn_ep.rules import limits

__all__ = ["limits"]
