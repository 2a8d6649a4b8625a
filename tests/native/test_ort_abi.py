"""Our declarations of ONNX Runtime's interface, checked against its real headers."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "native"


@pytest.fixture
def headers():
    root = os.environ.get("ORT_INCLUDE_DIR")
    if not root:
        pytest.skip("set ORT_INCLUDE_DIR to a folder that holds ONNX Runtime's headers")
    return next(Path(root).rglob("onnxruntime_c_api.h")).parent


def compile_check(native, headers):
    compiler = os.environ.get("CXX", "c++")
    flags = ["-std=c++17", "-fsyntax-only", f"-I{native}", f"-I{headers}"]
    command = [compiler, *flags, HERE / "ort_abi_check.cpp"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_declarations_match_the_headers(headers):
    done = compile_check(NATIVE, headers)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("file", "right", "wrong", "named"),
    [
        ("ort_functions.def", "OrtApi, 350,", "OrtApi, 349,", "Node_GetOperatorType"),
        ("ort_functions.def", "(const OrtNode*, int*)", "(const OrtNode*, long*)", "SinceVersion"),
        ("ort_structs.def", "U(OrtEp, GetPreferredDataLayout)", "", "OnRunStart"),
    ],
)
def test_a_wrong_declaration_is_caught(headers, tmp_path, file, right, wrong, named):
    native = shutil.copytree(NATIVE, tmp_path / "native")
    path = native / "abi" / file
    path.write_text(path.read_text().replace(right, wrong))
    done = compile_check(native, headers)
    assert done.returncode != 0
    assert named in done.stderr
