"""What builders are written with."""

from qnn_ep.compiler.emitter import Emitter
from qnn_ep.compiler.registry import Const, builder, require
from qnn_ep.errors import Unsupported
from qnn_ep.ir.ops import Op
from qnn_ep.ir.tensor import Tensor

__all__ = ["Const", "Emitter", "Op", "Tensor", "Unsupported", "builder", "require"]
