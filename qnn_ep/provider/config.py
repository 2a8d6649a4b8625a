"""The config entries of a session: ONNX Runtime's own keys, and the provider's options."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from qnn_ep import _native
from qnn_ep.options import FLAG, PATH, parse_value

_OPTION_PREFIX = f"ep.{_native.PROVIDER_NAME.lower()}."
_CONTINUED = " continued "
_LONGEST_VALUE = 500  # In characters. ONNX Runtime refuses values of a few thousand bytes.


def split_long_values(options: Mapping[str, str]) -> dict[str, str]:
    """Spread each long value over several keys, which `SessionConfig` joins again."""
    return {
        f"{key}{_CONTINUED}{start:010}" if start else key: value[start : start + _LONGEST_VALUE]
        for key, value in options.items()
        for start in range(0, len(value) or 1, _LONGEST_VALUE)
    }


class SessionConfig:
    def __init__(self, entries: Mapping[str, str]) -> None:
        self.entries = {k: v for k, v in entries.items() if not k.startswith(_OPTION_PREFIX)}
        self.options: dict[str, str] = {}
        for key in sorted(entries.keys() - self.entries.keys()):
            name = key.removeprefix(_OPTION_PREFIX).partition(_CONTINUED)[0]
            self.options[name] = self.options.get(name, "") + entries[key]
        # ONNX Runtime acts on these two itself, and takes nothing but "1" for on.
        self.allows_cpu = entries.get("session.disable_cpu_ep_fallback") != "1"
        self.writes_context = entries.get("ep.context_enable") == "1"
        self.embeds_context = self._flag("ep.context_embed_mode")
        self.shares_contexts = self._flag("ep.share_ep_contexts")
        self.stops_sharing = self._flag("ep.stop_share_ep_contexts")
        self.name_prefix = entries.get("ep.context_node_name_prefix", "")
        self.context_path: Path | None = PATH.parse(entries.get("ep.context_file_path", ""))

    def compiled_model_path(self, model: Path | None) -> Path | None:
        """Where ONNX Runtime writes the compiled form of `model`."""
        return self.context_path or (model and model.with_stem(f"{model.stem}_ctx"))

    def _flag(self, key: str) -> bool:
        return bool(parse_value(key, self.entries.get(key, "0"), FLAG))
