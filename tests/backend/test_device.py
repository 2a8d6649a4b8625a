"""What only a device does, through tests/support/device.c. Each test has a process of its own."""

import json
import subprocess
import textwrap
from pathlib import Path

import onnx
import pytest
from support import Model, command, normal, python

import qnn_ep
from qnn_ep.backend.discovery import find_backend, find_system_library

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parents[1]
EIGHT_GEN_3, X_ELITE = "57 75 8", "60 73 8"
PRELUDE = """
import gc, os, numpy as np, onnxruntime as ort, pytest, qnn_ep
from functools import partial
from qnn_ep.api import provider_of
from support import assert_outputs, check, normal, open_session, reference, single
m = single("MatMul", normal(4, 32), normal(32, 8))
on_device = {"backend_path": os.environ["DEVICE"]}
"""


class Device:
    def __init__(self, library, folder):
        self.folder, self.sdk = folder, folder / "sdk"
        self.sdk.mkdir()
        self.backend = self.sdk / "libQnnHtp.so"
        for name in (self.backend.name, "libcdsprpc.so"):
            (self.sdk / name).write_bytes(library.read_bytes())
        system = find_system_library(find_backend("htp"))
        (self.sdk / system.name).symlink_to(system)
        for name in ("V73Stub", "V73Skel", "V75Stub", "V75Skel"):
            (self.sdk / f"libQnnHtp{name}.so").touch()

    def environment(self, chip=EIGHT_GEN_3, driver=False, **variables):
        own = {"DEVICE": self.backend, "DEVICE_CHIP": chip, "DEVICE_LOG": self.folder / "log"}
        own |= {"LD_LIBRARY_PATH": self.sdk} if driver else {}
        return {name: str(value) for name, value in (own | variables).items()}

    def run(self, code, **settings):
        source = PRELUDE + textwrap.dedent(code)
        return python(source, cwd=self.folder, env=self.environment(**settings))

    def calls(self, name):
        lines = (line.split() for line in (self.folder / "log").read_text().splitlines())
        return [rest for call, *rest in lines if call == name]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("device") / "device.so"
    flags = "-shared", "-fPIC", f"-I{TESTS.parent / 'native'}", f'-DREAL="{find_backend("htp")}"'
    subprocess.run(["cc", *flags, TESTS / "support" / "device.c", "-o", path], check=True)
    return path


@pytest.fixture
def device(library, tmp_path):
    return Device(library, tmp_path)


def test_the_chip_is_the_devices_own_for_the_cache_and_for_compiled_models(device):
    code = """
        session = check(m, cache_dir="cache", **on_device)
        target = provider_of(session).connection.backend.target
        assert (target.soc, target.is_on_device) == (int(os.environ["DEVICE_CHIP"][:2]), True)
        config = {"ep.context_enable": 1, "ep.context_file_path": f"{target.soc}.onnx"}
        open_session(m, config=config, **on_device)
    """
    device.run(code)
    for_one_chip = len(list((device.folder / "cache").rglob("*")))
    device.run(code, chip=X_ELITE)
    assert len(list((device.folder / "cache").rglob("*"))) > for_one_chip
    assert {call[0] for call in device.calls("deviceCreate")} == {"configured=0"}
    device.run(
        """
        with pytest.raises(qnn_ep.InputError, match=r"for SM8650 .HTP v75.* is SC8380XP .v73"):
            open_session("57.onnx", **on_device)
        assert_outputs(open_session("60.onnx", **on_device), m.feed, reference(m))

        import onnx
        from onnxruntime.capi import onnxruntime_pybind11_state as runtime
        def rating(file):
            (line,) = [x.value for x in onnx.load(file).metadata_props if "compatibility" in x.key]
            devices = [x for x in ort.get_ep_devices() if x.ep_name == qnn_ep.get_ep_name()]
            return runtime.get_model_compatibility_for_ep_devices(devices, line).name
        assert (rating("60.onnx"), rating("57.onnx")) == ("EP_SUPPORTED_OPTIMAL", "EP_UNSUPPORTED")
        """,
        chip=X_ELITE,
    )


def test_the_skeletons_are_found_and_the_users_folders_stay_first(device):
    device.run("check(m, **on_device)", ADSP_LIBRARY_PATH="/mine")
    assert {call[1] for call in device.calls("deviceCreate")} == {f"skeletons=/mine;{device.sdk}"}


@pytest.mark.parametrize("how", [[], ["--c"]], ids=["engine", "c"])
def test_a_replay_finds_them_too(device, how):
    device.run("with qnn_ep.record('dump'): check(m, **on_device)")
    (device.folder / "log").unlink()
    arguments = "replay", device.folder / "dump", "--backend", device.backend, *how
    done = command(*arguments, env=device.environment())
    assert done.returncode == 0, done.stdout + done.stderr
    assert {call[1] for call in device.calls("deviceCreate")} == {f"skeletons={device.sdk}"}


def test_errors_name_what_is_missing(device):
    (device.sdk / "libQnnHtpV75Skel.so").unlink()
    device.run("""
        os.environ["DEVICE_FAILS"] = "deviceCreate 14001 9"
        with pytest.raises(qnn_ep.BackendError, match="open the NPU: libcdsprpc.*V75Skel.so is"):
            open_session(m, **on_device)
        os.environ["DEVICE_FAILS"] = "contextCreateFromBinary 1002 9"
        with pytest.raises(qnn_ep.BackendError, match="the NPU has no memory"):
            open_session(m, **on_device)
    """)


@pytest.mark.parametrize("status", [14001, 1007])
def test_a_worker_that_cannot_open_the_npu_leaves_the_work_to_this_process(device, status):
    device.run(f"""
        import subprocess
        only_in_workers = os.environ | dict(DEVICE_FAILS="deviceCreate {status} 99")
        subprocess.Popen = partial(subprocess.Popen, env=only_in_workers)
        m.Tanh(m.Neg(m.MatMul(m.input(normal(4, 32)), normal(32, 8))))
        apart = dict(cpu_nodes="Neg", allow_cpu=True, keep_small_partitions=True)
        with pytest.warns(qnn_ep.QnnWarning, match="cannot open the NPU.*{status}") as caught:
            session = check(m, **apart, **on_device)
        assert len(caught) == 1
        assert [refusal.node.op for refusal in provider_of(session).refusals()] == ["Neg"]
    """)


@pytest.mark.parametrize("status", [1007, 1011])
def test_a_run_outlives_a_restart_of_the_npu(device, status):
    device.run(f"""
        session = check(m, **on_device)
        os.environ["DEVICE_FAILS"] = "graphExecute {status} 1"
        assert_outputs(session, m.feed, reference(m))
        os.environ["DEVICE_FAILS"] = "graphExecute {status} 2"
        with pytest.raises(Exception, match="graphExecute.*{status}"):
            session.run(None, m.feed)
        assert_outputs(session, m.feed, reference(m))
        assert not provider_of(session).refusals()
    """)


@pytest.mark.slow
def test_the_partitions_of_a_model_share_a_spill_fill_buffer(device):
    m = Model()
    x = m.input(normal(1, 32, 256, 256))  # Two of these do not fit in VTCM.
    for _ in range(2):
        scaled = m.Mul(x, m.GlobalAveragePool(m.Conv(x, normal(32, 32, 1, 1))))
        x = m.Neg(m.Add(m.Transpose(scaled, perm=[0, 1, 3, 2]), x))
    source = m.save(device.folder / "model.onnx")
    options = {"enable_htp_spill_fill_buffer": True, "cpu_nodes": "Neg", "vtcm_mb": 1}
    code = f"qnn_ep.compile_model('{source}', 'out.onnx', soc_model=57, verify='off', **{options})"
    python(f"import qnn_ep; {code}", cwd=device.folder)
    nodes = onnx.load(device.folder / "out.onnx").graph.node
    sizes = [x.i for node in nodes for x in node.attribute if x.name == "max_size"]
    assert len(sizes) == 2
    assert min(sizes) > 0
    device.run("open_session('out.onnx', allow_cpu=True, htp_reused_io_limit_mb=7, **on_device)")
    first, room = device.calls("loaded")[0][0], str(max(sizes))
    assert device.calls("group") == [["0", room], [first, room]]
    assert device.calls("reused_io") == [["7"], ["7"]]

    (device.folder / "log").unlink()
    device.run("""
        session = open_session("out.onnx", allow_cpu=True, **on_device)
        os.environ["DEVICE_RESTART"] = "1"
        session.run(None, {"x0": np.ones((1, 32, 256, 256), "f4")})
    """)
    leader = device.calls("loaded")[2][0]
    assert device.calls("group")[2:] == [["0", room], [leader, room]]


def test_high_clocks_are_released_after_the_last_run_and_come_back(device):
    device.run("""
        import time
        def wait_for_release(votes):
            deadline = time.monotonic() + 60
            while open("log").read().count("vote") < votes and time.monotonic() < deadline:
                time.sleep(0.05)
        session = open_session(m, htp_performance_mode="burst", verify="off", **on_device)
        wait_for_release(2)
        session.run(None, m.feed)
        wait_for_release(4)
    """)
    assert device.calls("vote") == [["0xa0"], ["0x30"]] * 2


def test_a_device_that_cannot_compile_for_another_chip_says_so(device):
    device.run("""
        os.environ["DEVICE_FAILS"] = "deviceCreate 14001 9"
        with pytest.raises(qnn_ep.OptionError, match="is SM8650, and cannot compile for .*69"):
            open_session(m, soc_model=69, **on_device)
    """)


def test_a_model_for_a_chip_with_more_memory_is_not_rated_as_fitting(device):
    code = """
        from qnn_ep.provider.context.compatibility import rate_chip
        from qnn_ep.backend.library import load_library
        from pathlib import Path
        print(rate_chip(load_library(Path(os.environ["DEVICE"])), 43).name)
    """
    assert "UNSUPPORTED" in device.run(code, chip="64 73 2")
    assert "PREFER_RECOMPILATION" in device.run(code, chip="85 73 8")  # It has no half precision.


def test_tensors_in_shared_memory_are_registered_once_and_computed_on(device):
    code = """
        session = check(m, enable_htp_shared_memory_allocator=True, **on_device)
        npu = next(x for x in ort.get_ep_devices() if x.ep_name == qnn_ep.get_ep_name())
        shared = npu.memory_info(ort.OrtDeviceMemoryType.HOST_ACCESSIBLE)
        assert shared.name == "QnnHtpShared"
        x, y = (
            ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, memory_info=shared)
            for shape in ([4, 32], [4, 8])
        )
        binding = session.io_binding()
        binding.bind_ortvalue_input("x0", x)
        binding.bind_ortvalue_output(session.get_outputs()[0].name, y)
        for seed in (1, 2):
            x.numpy()[:] = feed = normal(4, 32, seed=seed)
            session.run_with_iobinding(binding)
            np.testing.assert_allclose(y.numpy(), reference(m, {"x0": feed})[0], atol=0.03)
        del binding, x, y
    """
    device.run(code, driver=True)
    assert [len(device.calls(x)) for x in ("memRegister", "memDeRegister", "rpcmem_free")] == [
        2
    ] * 3


def test_the_allocator_needs_the_driver():
    with pytest.raises(qnn_ep.OptionError, match="needs libcdsprpc"):
        qnn_ep.session(_relu(), enable_htp_shared_memory_allocator=True)


def _relu():
    m = Model()
    m.Relu(m.input(normal(4)))
    return m.bytes()


def doctor(*arguments, env=None):
    done = command("doctor", "--json", *arguments, env=env)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["ok"])
    return [(each["check"], each["status"], each["detail"]) for each in report["findings"]]


@pytest.mark.parametrize(("chip", "floats"), [("8 Gen 3", "ok"), ("QCS6490", "skipped")])
def test_doctor_runs_its_graphs_on_the_emulator(chip, floats):
    findings = doctor("--option", f"soc_model={chip}")
    assert [status for _, status, _ in findings] == ["ok"] * 4 + [floats] * 2
    assert "emulator" in findings[1][2]


def test_doctor_names_the_chip_and_what_to_mend(device):
    (device.sdk / "libQnnHtpV75Stub.so").unlink()
    findings = doctor("--option", f"backend_path={device.backend}", env=device.environment())
    assert findings[1] == ("chip", "ok", "Snapdragon 8 Gen 3 / SM8650, HTP v75, 8 MB of VTCM")
    problems = " ".join(detail for _, status, detail in findings if status == "problem")
    assert "libcdsprpc.so cannot be loaded" in problems
    assert "has no libQnnHtpV75Stub.so" in problems
    assert findings[-1][:2] == ("graphs", "skipped")


def test_doctor_on_a_missing_library(tmp_path):
    ((check, status, detail),) = doctor("--option", f"backend_path={tmp_path / 'none.so'}")
    assert (check, status) == ("libraries", "problem")
    assert "none.so" in detail
