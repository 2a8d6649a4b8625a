"""The exceptions and the warning that the package raises."""

from __future__ import annotations

# ONNX Runtime's own words, which callers look for.
FALLBACK_IS_DISABLED = "fallback to CPU EP has been explicitly disabled"


class Error(Exception):
    """The base of every error that qnn_ep raises on purpose."""


class InputError(Error, ValueError):
    """A file, option or value from the user cannot be used. Commands exit with status 2."""


class OptionError(InputError):
    """An unknown provider option, or a bad value for one."""


class BackendError(Error, RuntimeError):
    """A QNN library cannot be used, or one of its calls failed."""


class Unsupported(Error):
    """Raised while lowering a node, to leave it to the CPU provider. The message is the reason."""


class QnnWarning(UserWarning):
    """Something that the user should know, although the work went on."""


class NoSuchNode(QnnWarning):
    """An option names a node that the model does not have."""
