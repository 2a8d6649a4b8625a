"""Where the package's built files are, and what this platform calls them."""

from __future__ import annotations

import os
import platform
import re
import sys
from pathlib import Path

from qnn_ep import _native


def installed(name: str) -> Path:
    """A file or folder that the build installed beside the extension module."""
    return Path(_native.__file__).with_name(name)


def library_name(base: str) -> str:
    return f"{base}.dll" if sys.platform == "win32" else f"lib{base}.so"


def is_arm64() -> bool:
    """Of the machine. On Windows, Python itself may be for x86-64."""
    return platform.machine().lower() in ("arm64", "aarch64")


def sdk_library_folders() -> tuple[str, ...]:
    """The folders under an SDK's lib/ that suit this machine, best first."""
    if sys.platform == "win32":
        if "ARM64" in sys.version:
            return ("aarch64-windows-msvc",)
        return ("arm64x-windows-msvc",) if is_arm64() else ("x86_64-windows-msvc",)
    if is_arm64():
        return ("aarch64-oe-linux-gcc11.2", "aarch64-ubuntu-gcc9.4", "aarch64-oe-linux-gcc9.3")
    return ("x86_64-linux-clang",)


def python_executable() -> str | None:
    """This Python as a program. In a frozen or embedding app, `sys.executable` is the app."""
    if getattr(sys, "frozen", False) or "__compiled__" in globals():  # The latter is Nuitka's mark.
        return None
    name = "python.exe" if os.name == "nt" else "bin/python{}.{}".format(*sys.version_info)
    for path in (Path(sys.executable or ""), Path(sys.base_exec_prefix, name)):
        is_python = re.fullmatch(r"python[\d.]*[dtw]?(_d)?(\.exe)?", path.name.lower())
        if is_python and os.path.lexists(path):
            return str(path)
    return None
