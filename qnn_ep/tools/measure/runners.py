"""The engines that a model runs on. Each has the same `infer(feed)`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import onnxruntime as ort

from qnn_ep import api
from qnn_ep.backend.backend import target_of
from qnn_ep.backend.discovery import find_backend
from qnn_ep.backend.library import load_library
from qnn_ep.ir.chips import Chip, chip
from qnn_ep.ir.source.cpu import cpu_session
from qnn_ep.ir.tensor import Array
from qnn_ep.options import Options
from qnn_ep.tools.model.files import EditedModel, source_and_config
from qnn_ep.tools.model.inputs import Feed, settings_for

if TYPE_CHECKING:
    from qnn_ep.provider.session import Session

Runnable: TypeAlias = Path | bytes | EditedModel


def chip_for(options: Options) -> Chip:
    """The one that a session with these options compiles for."""
    library = load_library(find_backend(options.backend_path or options.backend_type or "htp"))
    return chip(target_of(library, options).soc)


class Runner:
    session: ort.InferenceSession

    def infer(self, feed: Mapping[str, Array]) -> Feed:
        """The outputs that are tensors, by name."""
        named = zip(self.session.get_outputs(), api.run(self.session, feed), strict=True)
        return {info.name: y for info, y in named if isinstance(y, np.ndarray)}


class Cpu(Runner):
    """ONNX Runtime's CPU provider, whose results count as right."""

    def __init__(self, model: Runnable) -> None:
        self.session = cpu_session(*source_and_config(model))


class Npu(Runner):
    """This provider, on whichever backend the options name."""

    def __init__(
        self, model: Runnable, options: Options, settings: ort.SessionOptions | None = None
    ) -> None:
        source, config = source_and_config(model)
        for key, value in config.items():
            settings = settings or settings_for()
            settings.add_session_config_entry(key, value)
        self.session = api.session(source, settings, **options.as_text())

    @property
    def provider(self) -> Session:
        return api.provider_of(self.session)
