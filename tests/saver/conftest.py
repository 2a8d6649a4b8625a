import json
import shutil
from types import SimpleNamespace

import pytest
from support.dumps import VARIABLE, record_model, small_model

from qnn_ep.backend.discovery import find_backend
from qnn_ep.cli import main


@pytest.fixture(autouse=True)
def _own_folder_and_no_variable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(VARIABLE, raising=False)


@pytest.fixture
def cli(capfd):
    """Run `qnn-ep` in this process."""

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        data = json.loads(out) if "--json" in arguments else None
        return SimpleNamespace(status=status, out=out, err=err, json=data)

    return run


@pytest.fixture(scope="session")
def htp():
    return find_backend("htp")


@pytest.fixture(scope="session")
def _recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    record_model(small_model(), folder, runs=2)
    return folder


@pytest.fixture
def dump(_recorded, tmp_path):
    """A live dump of two runs of `small_model()`, to do anything with."""
    return shutil.copytree(_recorded, tmp_path / "dump")


@pytest.fixture(params=[(), ("--c",)], ids=["python", "c"])
def way(request):
    """The arguments for each way to replay."""
    return request.param
