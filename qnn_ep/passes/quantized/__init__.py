"""The parts of `passes.fold_qdq`: what each kind of op needs in order to run quantized."""

from qnn_ep.errors import Unsupported


class StaysFloat(Unsupported):
    """A unit cannot be computed accurately in fixed point."""
