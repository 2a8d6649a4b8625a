"""The recorder as the backend of other programs, and dumps by Qualcomm's Saver."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import command, python, reference
from support.dumps import crashing_graph, make, small_model

from qnn_ep._util import resources
from qnn_ep.saver.reader import read_trace
from qnn_ep.saver.replay import replay

pytestmark = pytest.mark.slow

CLIENT = """
import os, sys
from support import qualcomm_session
from support.dumps import small_model
m = small_model()
m.save("m.onnx")
"""


def test_qualcomms_provider_is_recorded_with_its_context_binary():
    code = """
config = {"ep.context_enable": "1", "ep.context_embed_mode": "1", "ep.context_file_path": "c.onnx"}
first = qualcomm_session("m.onnx", backend_path=sys.argv[1], config=config).run(None, m.feed)
again = qualcomm_session("c.onnx", backend_path=os.environ["QNN_EP_RECORDER"]).run(None, m.feed)
assert first[0].any() and (first[0] == again[0]).all()
print("from the command")
"""
    done = command("record", "dump", "--", sys.executable, "-c", CLIENT + code, "{recorder}")
    assert done.returncode == 0, done.stderr
    assert "from the command" in done.stdout
    trace = read_trace("dump")
    functions = {call.function for call in trace.calls}
    assert functions >= {"backendValidateOpConfig", "contextGetBinary", "contextCreateFromBinary"}
    for compiled in (False, True):
        outcome = replay("dump", compiled=compiled)
        assert (outcome.bit_for_bit, outcome.runs) == (True, 2)


def test_the_recorder_path_needs_no_setting_up():
    code = """
import qnn_ep
qualcomm_session("m.onnx", backend_path=qnn_ep.get_recorder_path()).run(None, m.feed)
"""
    python(CLIENT + code)
    assert Path("saver_output/saver_output.c").exists()
    assert replay("saver_output").bit_for_bit


def test_a_command_that_crashes_in_the_backend_still_gets_its_c_file(cli, tmp_path):
    program = make(crashing_graph().write(tmp_path / "source").folder)
    done = cli("record", "dump", "--", program, "{recorder}", "--report", "report")
    assert done.status == 1
    assert "ended with SIGFPE" in done.out
    assert "in flight when the recording ended" in done.out
    assert [call.function for call in read_trace("dump").in_flight] == ["graphFinalize"]
    assert "graphFinalize crashed with SIGFPE" in replay("dump", compiled=True).summary


def test_each_process_of_a_command_gets_a_dump(cli, dump):
    twice = ["sh", "-c", '"$0" "$QNN_EP_RECORDER" && "$0" "$QNN_EP_RECORDER"', make(dump)]
    for _ in range(2):  # The second time replaces both.
        dumps = cli("record", "new", "--json", "--max-runs", "1", "--", *twice).json["dumps"]
        assert [replay(each["folder"]).runs for each in dumps] == [1, 1]


def test_our_own_provider_is_recorded_as_it_is():
    code = CLIENT + "from support import open_session; open_session(m).run(None, m.feed)"
    assert command("record", "dump", "--", sys.executable, "-c", code).returncode == 0
    assert replay("dump").bit_for_bit


def test_a_command_that_records_nothing_fails(cli, dump):
    assert cli("record", dump, "--", "no-such-program").status == 2
    assert read_trace(dump).runs
    done = cli("record", "empty", "--", "true")
    assert (done.status, "Nothing was recorded" in done.out) == (1, True)


def test_what_cannot_be_recorded_is_forwarded_and_reported(cli, htp):
    Path("client.c").write_text("""
        #include <dlfcn.h>
        #include <stdio.h>
        #include "qnn_abi.h"
        int main(int argc, char** argv) {
          QnnEp_GetProviders_t* get = dlsym(dlopen(argv[1], RTLD_NOW), "QnnInterface_getProviders");
          const QnnInterface_t** providers;
          uint32_t count, custom[16] = {12345};
          get(&providers, &count);
          const QnnEp_Functions_t* qnn = &providers[0]->functions;
          const QnnEp_Config_t config = {0, {custom}}, *configs[] = {&config, 0};
          typedef Qnn_ErrorHandle_t Function(long, long, long, long, long, long, long, long, long);
          Function* const* later = (void*)(qnn + 1);
          void *backend, *device;
          qnn->backendCreate(0, 0, &backend);
          int statuses[] = {qnn->deviceCreate(0, configs, &device), qnn->memRegister(0, 0, 0, 0),
                            later[0](0, 0, 0, 0, 0, 0, 0, 0, 0)};
          qnn->backendFree(backend);
          printf("statuses %d %d %d.\\n", statuses[0], statuses[1], statuses[2]);
        }
    """)
    subprocess.run(
        ["cc", f"-I{resources.installed('templates')}", "client.c", "-o", "client", "-ldl"],
        check=True,
    )
    direct = subprocess.run(["./client", htp], capture_output=True, text=True, check=True).stdout
    statuses = next(line for line in direct.splitlines() if line.startswith("statuses"))
    assert " 0" not in statuses
    done = cli("record", "dump", "--", "./client", "{recorder}")
    assert statuses in done.out
    gaps = ("custom device config 12345", "memRegister", "the function in slot 68")
    assert read_trace("dump").gaps == gaps
    for gap in gaps:
        assert gap in done.err
        assert any(gap in note for note in replay("dump").notes)


@pytest.fixture(scope="module")
def qualcomm_dump(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qualcomm")
    code = """
from qnn_ep.backend.discovery import find_backend
saver = str(find_backend("saver"))
qualcomm_session("m.onnx", qnn_saver_path=saver).run(None, m.feed)
"""
    python(CLIENT + code, cwd=folder)
    return folder / "saver_output"


def test_qualcomms_dump_replays_and_converts(cli, qualcomm_dump, backend):
    before = sorted(qualcomm_dump.iterdir())
    done = cli(
        "replay", qualcomm_dump, "--c", "--backend", backend, "--record", "ours", "--out", "y.npz"
    )
    assert done.status == 0, done.out
    np.testing.assert_allclose(np.load("y.npz")["y"], reference(small_model())[0], atol=0.01)
    assert sorted(qualcomm_dump.iterdir()) == before
    assert replay("ours").bit_for_bit
    assert ("SoC SC8380XP" in cli("show", "ours").out) == (backend == "htp")


def test_qualcomms_dump_is_not_run_unasked(cli, qualcomm_dump):
    done = cli("replay", qualcomm_dump)
    assert done.status == 2
    assert "runs it as a program" in done.err


@pytest.mark.parametrize(
    ("name", "message"), [("params.bin", "too short"), ("saver_output.c", "does not compile")]
)
def test_a_damaged_dump_of_qualcomms_is_refused(cli, qualcomm_dump, name, message):
    path = Path(shutil.copytree(qualcomm_dump, "damaged"), name)
    path.write_bytes(path.read_bytes()[:-100])
    done = cli("replay", "damaged", "--c")
    assert done.status == 2
    assert message in done.err
