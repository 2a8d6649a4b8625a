"""An ONNX Runtime execution provider for Qualcomm's NPU, with record and replay.

The names in `__all__` are the public ones, listed in docs/api.md. Every submodule is private.
"""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING

# In a checkout, the source folder hides the installed one, which has the native libraries.
__path__ = pkgutil.extend_path(__path__, __name__)

if TYPE_CHECKING:
    from qnn_ep.api import get_ep_name, get_ep_names, get_library_path, register, session
    from qnn_ep.compiler.registry import remove_builder
    from qnn_ep.compiler.toolkit import Const, Emitter, Op, Tensor, builder, require
    from qnn_ep.errors import BackendError, Error, InputError, OptionError, QnnWarning, Unsupported
    from qnn_ep.ir.ops import OpDef
    from qnn_ep.provider.events import (
        Event,
        PartitionState,
        SessionState,
        add_listener,
        remove_listener,
        state,
    )
    from qnn_ep.saver.recording import get_recorder_path, record
    from qnn_ep.tools.accelerate import accelerate
    from qnn_ep.tools.chat.quantize import ChatQuantization, quantize_chat
    from qnn_ep.tools.deploy.compile import compile_model
    from qnn_ep.tools.deploy.records import Compiled
    from qnn_ep.tools.diagnose.compare import Comparison, compare
    from qnn_ep.tools.diagnose.explain import Explanation, explain
    from qnn_ep.tools.diagnose.profile import Profile, profile
    from qnn_ep.tools.diagnose.report import Report, report
    from qnn_ep.tools.quantize.quantize import quantize
    from qnn_ep.tools.quantize.result import Quantization

__all__ = [
    "BackendError", "ChatQuantization", "Comparison", "Compiled", "Const", "Emitter", "Error",
    "Event", "Explanation", "InputError", "Op", "OpDef", "OptionError", "PartitionState", "Profile",
    "QnnWarning", "Quantization", "Report", "SessionState", "Tensor", "Unsupported", "accelerate",
    "add_listener", "builder", "compare", "compile_model", "explain", "get_ep_name", "get_ep_names",
    "get_library_path", "get_recorder_path", "profile", "quantize", "quantize_chat", "record",
    "register", "remove_builder", "remove_listener", "report", "require", "session", "state",
]  # fmt: skip

# Searched in this order, on first use of a name: pytest imports the package in every user's suite.
_HOMES = (
    "errors",
    "api",
    "provider.events",
    "compiler.toolkit",
    "compiler.registry",
    "ir.ops",
    "saver.recording",
    "tools.accelerate",
    "tools.deploy.compile",
    "tools.diagnose.explain",
    "tools.diagnose.compare",
    "tools.diagnose.profile",
    "tools.diagnose.report",
    "tools.quantize.quantize",
    "tools.chat.quantize",
)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("qnn_ep._native").VERSION
    for home in _HOMES if name in __all__ else ():
        module = importlib.import_module(f"qnn_ep.{home}")
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module 'qnn_ep' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
