"""Building a dump with Visual Studio's flags and the Android NDK's, through stand-ins."""

import shutil
import subprocess

import pytest
from support.dumps import run_program

pytestmark = pytest.mark.skipif(not shutil.which("clang"), reason="needs Clang")
# Clang reads the flags as Visual Studio would, but has no headers for Windows, so `cc` builds.
CL = """#!/bin/sh
clang --driver-mode=cl -Werror=unknown-argument -Werror=unused-command-line-argument -### "$@" \\
  2>&1 | grep -E "^clang.*(error|warning):" && exit 1
for each; do case $each in -Fe*) out=${each#-Fe};; *.c) source=${each#-Tc};; esac; done
exec cc -o "$out" "$source" -ldl
"""
NDK = """#!/bin/sh
[ "$1" = -dumpmachine ] && echo aarch64-unknown-linux-android29 && exit
echo "$@" >arguments
exec clang -Werror "$@"
"""


def compiler(path, script):
    path.write_text(script)
    path.chmod(0o755)
    return path


def test_visual_studio(cli, dump, htp, tmp_path, monkeypatch):
    cl = compiler(tmp_path / "cl", CL)
    assert subprocess.run([cl, "-fPIC", dump / "saver_output.c"], check=False).returncode
    subprocess.run(["make", f"CC={cl}"], cwd=dump, check=True)
    assert run_program(dump / "saver_output.exe", htp, cwd=dump).returncode == 0
    monkeypatch.setenv("CC", str(cl))
    assert cli("replay", dump, "--c", "--json").json["bit_for_bit"]


def test_the_ndk_on_a_windows_host(dump, htp, tmp_path):
    clang = compiler(tmp_path / "aarch64-linux-android29-clang", NDK)
    subprocess.run(["make", f"CC={clang}", "OS=Windows_NT"], cwd=dump, check=True)
    assert "-ldl" in (dump / "arguments").read_text().split()
    assert run_program(dump / "saver_output", htp, cwd=dump).returncode == 0
