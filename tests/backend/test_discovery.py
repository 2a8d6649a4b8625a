import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import check, normal, python, single

import qnn_ep
from qnn_ep._util.resources import library_name, sdk_library_folders
from qnn_ep.backend.discovery import find_backend, locate

NATIVE = Path(__file__).parents[2] / "native"


def relu():
    return single("Relu", normal(4))


def build_library(folder, source):
    (folder / "library.c").write_text(source)
    command = ["cc", "-shared", "-fPIC", f"-I{NATIVE}", "library.c", "-o", "library.so"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "library.so"


@pytest.mark.parametrize("variable", ["QAIRT_SDK_ROOT", "QNN_SDK_ROOT"])
def test_an_sdk_comes_before_the_wheel(tmp_path, monkeypatch, variable):
    library = tmp_path / "lib" / sdk_library_folders()[0] / library_name("QnnHtp")
    library.parent.mkdir(parents=True)
    library.touch()
    assert locate(library.name)[0] == "wheel"
    monkeypatch.setenv(variable, str(tmp_path))
    assert find_backend("htp") == library


def test_a_bare_file_name_is_looked_for():
    check(relu(), backend_path=library_name("QnnHtp"))


def test_a_missing_cpu_backend_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("QNN_EP_CACHE", str(tmp_path))
    with pytest.raises(qnn_ep.InputError, match="qnn-ep backends --install cpu"):
        check(relu(), backend_type="cpu")


def test_a_missing_library_is_an_error(tmp_path):
    with pytest.raises(qnn_ep.InputError, match=r"nothing\.so' does not exist"):
        check(relu(), backend_path=tmp_path / "nothing.so")


def test_a_file_that_is_no_library_is_an_error(tmp_path):
    (tmp_path / "text.so").write_text("text" * 100)
    with pytest.raises(qnn_ep.BackendError, match=r"text\.so"):
        check(relu(), backend_path=tmp_path / "text.so")


def test_a_library_that_is_not_qnn_is_an_error():
    with pytest.raises(qnn_ep.BackendError, match="is not a QNN backend"):
        check(relu(), backend_path=np.random._common.__file__)


@pytest.mark.parametrize(("version", "message"), [("2, 10", "too old"), ("1, 30", "version 2")])
def test_a_library_that_is_too_old_is_an_error(tmp_path, version, message):
    source = """
        #include "abi/qnn_abi.h"
        static const QnnInterface_t provider = {6, "old", {{VERSION}}};
        static const QnnInterface_t* providers[] = {&provider};
        Qnn_ErrorHandle_t QnnInterface_getProviders(const QnnInterface_t*** list, uint32_t* n) {
          *list = providers, *n = 1;
          return 0;
        }
    """
    library = build_library(tmp_path, source.replace("VERSION", version))
    with pytest.raises(qnn_ep.BackendError, match=message):
        check(relu(), backend_path=library)


def test_a_second_htp_version_is_refused_before_it_is_loaded(tmp_path):
    check(relu())
    other = shutil.copy(find_backend("saver"), tmp_path / library_name("QnnHtp"))
    with pytest.raises(qnn_ep.BackendError, match="second HTP version"):
        check(relu(), backend_path=other)


@pytest.mark.parametrize("option", ["backend_type", "qnn_saver_path"])
def test_qualcomms_saver_can_be_chosen(tmp_path, option):
    code = """
        import sys, pytest, qnn_ep
        from support import normal, open_session, single
        m = single("Relu", normal(4))
        with pytest.warns(qnn_ep.QnnWarning, match="computes nothing"):
            open_session(m, **{sys.argv[1]: sys.argv[2]}).run(None, m.feed)
    """
    value = "saver" if option == "backend_type" else find_backend("saver")
    python(code, option, value, cwd=tmp_path)
    assert "interface.graphExecute(" in (tmp_path / "saver_output" / "saver_output.c").read_text()
