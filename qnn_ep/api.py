"""Registering the provider and opening sessions on it."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qnn_ep import _native
from qnn_ep._util.files import check_readable, not_a_model_reason, restrict
from qnn_ep.errors import FALLBACK_IS_DISABLED, BackendError, Error, InputError, OptionError
from qnn_ep.options import options_as_text

if TYPE_CHECKING:
    import onnxruntime as ort

    from qnn_ep.ir.source import SourceGraph
    from qnn_ep.provider.session import Session
    from qnn_ep.provider.store.outline import Outline

_REFUSALS_SHOWN = 5
_registration_lock = threading.Lock()
_added: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()
_providers: weakref.WeakKeyDictionary[Any, Session] = weakref.WeakKeyDictionary()


def get_ep_name() -> str:
    return _native.PROVIDER_NAME


def get_ep_names() -> list[str]:
    return [get_ep_name()]


def get_library_path() -> str:
    """The library to give to `onnxruntime.register_execution_provider_library`."""
    return _native.__file__


def _devices() -> list[Any]:
    import onnxruntime as ort

    return [device for device in ort.get_ep_devices() if device.ep_name == get_ep_name()][:1]


def register() -> None:
    """Make the provider known to ONNX Runtime. Safe to repeat."""
    import onnxruntime as ort

    with _registration_lock:
        if not _devices():
            ort.register_execution_provider_library(get_ep_name(), get_library_path())


def session(
    model: str | os.PathLike[str] | bytes,
    session_options: ort.SessionOptions | None = None,
    **options: object,
) -> ort.InferenceSession:
    """Open `model` on this provider, raising the errors that ONNX Runtime would only log.

    The keywords are provider options. The provider is added to `session_options`.
    """
    if not isinstance(model, bytes):
        check_readable(Path(model).expanduser(), "model")
    elif problem := not_a_model_reason(model):
        raise InputError(f"the model {problem}")
    register()
    given = options_as_text(options)
    # No outline then: SessionOptions can change the graph, and do not tell how.
    if isinstance(model, bytes) or session_options is not None:
        return _open(model, session_options, given)
    return _open_file(os.path.expanduser(model), given)  # noqa: PTH111


def _open_file(path: str, options: Mapping[str, str]) -> ort.InferenceSession:
    """Opens the model's outline in its place, if the cache has one."""
    from qnn_ep.provider.store.outline import OutlineFile

    kept = None
    with suppress(Error):  # Opening the model will say what is wrong.
        kept = OutlineFile.find(Path(path), options)
    if kept and (outline := kept.read()):
        with suppress(Error, OSError, ValueError, LookupError):  # The entry has to be rebuilt.
            outline = replace(outline, read_model=partial(_read_graph, Path(path).absolute()))
            opened = _open(outline.model, None, options, outline)
            # `set_providers` opens the model again, from these.
            opened._model_path, opened._model_bytes = path, None
            return opened
    opened = _open(path, None, options)
    provider = provider_of(opened)
    if kept and len(provider.plans) == 1:
        kept.write(provider.plans[0], provider.options, opened)
    return opened


def _read_graph(path: Path, reader: Callable[[SourceGraph], None]) -> None:
    """Calls `reader` with the graph that a session would be offered, and opens none."""
    import onnxruntime as ort

    from qnn_ep.provider.watch import GraphWasRead, watching

    session_options = ort.SessionOptions()
    session_options.log_severity_level = 4
    _add_provider(session_options, {})
    with watching(reader=reader) as watch, suppress(Exception):
        ort.InferenceSession(path, session_options, enable_fallback=False)
    if watch.error and not isinstance(watch.error, GraphWasRead):
        raise watch.error


def _open(
    model: str | os.PathLike[str] | bytes,
    session_options: ort.SessionOptions | None,
    options: Mapping[str, str],
    outline: Outline | None = None,
) -> ort.InferenceSession:
    import onnxruntime as ort

    source = model if isinstance(model, bytes) else os.path.expanduser(model)  # noqa: PTH111
    return open_with(ort.InferenceSession, source, session_options, options, outline)


def open_with(
    construct: Callable[..., ort.InferenceSession],
    source: str | os.PathLike[str] | bytes,
    session_options: ort.SessionOptions | None,
    options: Mapping[str, str],
    outline: Outline | None = None,
) -> ort.InferenceSession:
    """`construct` takes the arguments of `onnxruntime.InferenceSession`."""
    import onnxruntime as ort

    from qnn_ep.provider.config import split_long_values
    from qnn_ep.provider.watch import watching

    session_options = session_options or ort.SessionOptions()
    _add_provider(session_options, split_long_values(options))
    with watching(outline) as watch:
        try:
            opened = construct(source, session_options, enable_fallback=False)
        except Exception as error:
            if watch.error is None:
                raise _explained(error, source, watch.sessions) from error
    if watch.error:
        raise watch.error
    if not watch.sessions:
        raise BackendError("ONNX Runtime opened the session without the provider")
    _providers[opened] = watch.sessions[-1]
    config = watch.sessions[-1].config
    if config.writes_context and not isinstance(source, bytes):
        from qnn_ep.provider.store.model_files import weight_sources

        if compiled := config.compiled_model_path(Path(source)):
            restrict(compiled, weight_sources(Path(source)))
    return opened


def run(opened: ort.InferenceSession, feed: Mapping[str, Any]) -> list[Any]:
    """`opened.run`, raising the provider's own error where ONNX Runtime would wrap it."""
    from qnn_ep.provider.watch import watching

    with watching() as watch:
        try:
            return list(opened.run(None, dict(feed)))
        except Exception:
            if watch.error is None:
                raise
    raise watch.error


def _add_provider(session_options: ort.SessionOptions, options: dict[str, str]) -> None:
    """ONNX Runtime cannot copy session options, nor take a provider out of them again."""
    if session_options not in _added:
        session_options.add_provider_for_devices(_devices(), options)
        _keep_float_biases(session_options)
        _added[session_options] = options
    elif _added[session_options] != options:
        raise OptionError(
            f"these SessionOptions already have the provider, with {_added[session_options]}; "
            "use new ones for other options"
        )


def has_provider(session_options: ort.SessionOptions) -> bool:
    return session_options in _added


def _keep_float_biases(session_options: ort.SessionOptions) -> None:
    """ONNX Runtime's pass overflows a bias whose channel has a tiny scale. Ours does not."""
    key, disabled = "optimization.disable_specified_optimizers", ["WeightBiasQuantization"]
    with suppress(RuntimeError):  # The key is not set.
        disabled.insert(0, session_options.get_session_config_entry(key))
    session_options.add_session_config_entry(key, ";".join(disabled))


def _explained(error: Exception, model: object, sessions: list[Session]) -> Exception:
    """ONNX Runtime's own error, with what the provider knows about it."""
    plans = [plan for opened in sessions for plan in opened.plans]
    if FALLBACK_IS_DISABLED in str(error):
        refusals = sorted(
            {r.node.label: r for plan in plans for r in plan.refusals}.values(),
            key=lambda refusal: (refusal.stage != "finalize", refusal.cause is not None),
        )
        listed = "; ".join(map(str, refusals[:_REFUSALS_SHOWN]))
        more = "; `qnn-ep explain` lists the rest" if len(refusals) > _REFUSALS_SHOWN else ""
        return BackendError(f"{FALLBACK_IS_DISABLED}, but the NPU does not take {listed}{more}")
    if any(plan.partitions for plan in plans):
        return BackendError(str(error))
    name = "the model" if isinstance(model, bytes) else f"'{model}'"
    return InputError(f"ONNX Runtime cannot load {name}: {error}")


def provider_of(opened: ort.InferenceSession) -> Session:
    """The provider behind a session that `session` opened."""
    return _providers[opened]
