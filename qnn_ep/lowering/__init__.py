"""What builders are written with."""

from qnn_ep.errors import Unsupported
from qnn_ep.lowering.emitter import Emitter
from qnn_ep.lowering.registry import Const, builder, require
from qnn_ep.qnn.ops import Op
from qnn_ep.qnn.tensor import Tensor

__all__ = ["Const", "Emitter", "Op", "Tensor", "Unsupported", "builder", "require"]
