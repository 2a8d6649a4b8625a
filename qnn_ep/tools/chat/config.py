"""Reads and writes `genai_config.json`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qnn_ep.errors import InputError

CONFIG = "genai_config.json"
_SIZES = ("context_length", "vocab_size")
_DECODER_SIZES = (
    "head_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers",
)  # fmt: skip
_DEFAULT_NAMES = {
    "past_key_names": "past_key_values.%d.key",
    "present_key_names": "present.%d.key",
}


class Config:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / CONFIG
        try:
            self._whole = json.loads(self.path.read_bytes())
            self._model, self._decoder = self._whole["model"], self._whole["model"]["decoder"]
            if "pipeline" in self._decoder:
                raise InputError(f"'{folder}' is a pipeline of several models, or compiled already")
            self.model_path: Path = folder / self._decoder["filename"]
            self.longest: int = self._model["context_length"]
            self.vocabulary: int = self._model["vocab_size"]
            self.head_size: int = self._decoder["head_size"]
            self._names = {**self._decoder.get("inputs", {}), **self._decoder.get("outputs", {})}
            self._decoder.pop("sliding_window", None)  # In the plain form, no cache drops rows.
        except OSError as error:
            raise InputError(f"cannot read '{self.path}': {error.strerror}") from None
        except InputError:
            raise
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"'{self.path}' does not describe one decoder: {error!r}") from None
        for section, keys in ((self._model, _SIZES), (self._decoder, _DECODER_SIZES)):
            for key, size in ((key, section[key]) for key in keys if key in section):
                if type(size) is not int or size < 1:
                    raise InputError(
                        f"'{self.path}': {key} must be a whole number from 1, without quotes or a "
                        f"point, not {json.dumps(size)}"
                    )

    def name_of(self, key: str) -> str:
        """Of the model's input or output for one of onnxruntime-genai's."""
        return str(self._names.get(key, _DEFAULT_NAMES.get(key, key)))

    def as_text(self) -> str:
        return _text(self._whole)

    def as_pipeline(
        self, stages: Mapping[str, Any], window: int, context: int, cache_layers: int
    ) -> str:
        """The text for a folder whose models run in turn, on a cache in one buffer."""
        whole = json.loads(self.as_text())
        model, decoder = whole["model"], whole["model"]["decoder"]
        model |= {"type": "decoder-pipeline", "context_length": context}
        del decoder["filename"]
        windows = {"window_size": window, "slide_inputs": False, "slide_key_value_cache": False}
        decoder |= {"pipeline": [stages], "sliding_window": windows}
        decoder |= {"num_hidden_layers": cache_layers}
        decoder.setdefault("inputs", {})["attention_mask"] = self.name_of("attention_mask")
        decoder.setdefault("session_options", {})["provider_options"] = []
        search = {"max_length": context, "past_present_share_buffer": True}
        whole.setdefault("search", {}).update(search)
        return _text(whole)


def _text(config: Any) -> str:
    return json.dumps(config, indent=4) + "\n"
