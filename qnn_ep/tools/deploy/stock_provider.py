"""Runs a compiled file as an app will: on Qualcomm's own provider, with nothing of ours."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnxruntime as ort

from qnn_ep.errors import BackendError
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.tools.measure.runners import Runner
from qnn_ep.tools.model.inputs import Feed, settings_for


class Stock(Runner):
    """Open it in a process of its own, since the emulator has one chip for a process."""

    def __init__(self, model: Path, soc: int) -> None:
        import onnxruntime_qnn as qnn

        name, settings = qnn.get_ep_name(), settings_for()
        ort.set_default_logger_severity(4)
        ort.register_execution_provider_library(name, qnn.get_library_path())
        if not (devices := [device for device in ort.get_ep_devices() if device.ep_name == name]):
            raise BackendError("it finds no device")
        options = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": str(soc)}
        settings.add_provider_for_devices(devices[:1], options)
        self.session = ort.InferenceSession(str(model), settings, enable_fallback=False)


def run_on_stock_provider(model: Path, soc: int, feeds: Sequence[Feed]) -> list[Feed]:
    try:
        return list(map(Stock(model, soc).infer, feeds))
    except ORT_ERRORS as error:
        raise BackendError(str(error)) from None
