"""Decides which nodes run on the NPU, and compiles them."""

# These fill the tables that lowering reads.
from qnn_ep import builders, fusions, rules

__all__ = ["builders", "fusions", "rules"]
