import json
import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support import (
    Model,
    assert_outputs,
    command,
    normal,
    open_session,
    plan_of,
    qualcomm_session,
    reference,
    single,
)

import qnn_ep

pytestmark = pytest.mark.slow


def encoder():
    """With int64 and bool at both edges, and an input that the NPU has no use for."""
    m = Model()
    ids, mask = (
        m.input(np.array([[3, 1, 4, 1]]), "ids"),
        m.input(np.array([[1, 1, 0, 1]], bool), "mask"),
    )
    x = m.MatMul(m.Gather(normal(10, 8), ids), normal(8, 4), name="project")
    x = m.MatMul(m.Neg(m.Where(mask, x, 0.0), name="middle"), normal(4, 4))
    return m.output(x, m.ArgMax(x, axis=2), m.Greater(x, 0.0))


def quantized_cnn():
    m = Model()
    x = m.qdq(m.input(normal(1, 3, 8, 8), "image"), 0.03, np.uint8(128))
    weights = m.DequantizeLinear((normal(4, 3, 3, 3) * 30).astype("i1"), 0.01, np.int8(0))
    m.qdq(m.Conv(x, weights), 0.05, np.uint8(128))
    return m


def quantized_edges():
    m = Model()
    x = m.DequantizeLinear(m.input(np.arange(32, dtype="u1").reshape(4, 8)), 0.1, np.uint8(9))
    m.QuantizeLinear(m.Sigmoid(x), 1 / 256, np.uint8(0))
    return m


def assert_same(one, other, feed):
    for a, b in zip(one.run(None, feed), other.run(None, feed), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.fixture
def compiled(tmp_path):
    m = encoder()
    result = qnn_ep.compile_model(m.save(tmp_path / "m.onnx"), tmp_path / "out" / "m_ctx.onnx")
    return m, *result.files


@pytest.mark.parametrize("embed", [False, True], ids=["beside", "embedded"])
@pytest.mark.parametrize(
    ("make", "options", "partitions"),
    [
        (encoder, {}, 1),
        (encoder, {"cpu_nodes": "middle"}, 2),
        (quantized_cnn, {}, 1),
        (quantized_cnn, {"offload_graph_io_quantization": 0}, 1),
        (quantized_edges, {}, 1),
    ],
)
def test_ours_runs_on_both_providers_with_our_results(tmp_path, make, options, partitions, embed):
    m, out = make(), tmp_path / "é x" / "ctx.onnx"
    result = qnn_ep.compile_model(m.save(tmp_path / "m.onnx"), out, embed=embed, **options)
    assert result.partitions == partitions
    assert set(out.parent.iterdir()) == set(result.files)
    assert len(result.files) == 1 + partitions * (not embed)
    direct = open_session(m, allow_cpu=True, optimize=True, **options)
    assert_same(open_session(out, allow_cpu=True), direct, m.feed)
    assert_same(qualcomm_session(out), direct, m.feed)


@pytest.mark.parametrize("embed", [0, 1])
@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("make", [encoder, quantized_cnn])
def test_qualcomms_runs_on_ours_with_its_results(tmp_path, make, split, embed):
    m = make()
    if split:  # Qualcomm's provider has no Hardmax.
        m = Model()
        m.MatMul(m.Hardmax(m.MatMul(m.input(normal(4, 8)), normal(8, 8))), normal(8, 8))
    config = {"ep.context_enable": 1, "ep.context_embed_mode": embed}
    theirs = qualcomm_session(m.save(tmp_path / "m.onnx"), config)
    ours = open_session(tmp_path / "m_ctx.onnx", allow_cpu=True)
    assert len(plan_of(ours).partitions) >= 1 + split
    assert_same(ours, theirs, m.feed)


def test_the_compatibility_line_is_that_of_qualcomms_provider(tmp_path):
    source = quantized_cnn().save(tmp_path / "m.onnx")
    qualcomm_session(source, {"ep.context_enable": 1}, soc_model="57", htp_arch="75", vtcm_mb="8")
    qnn_ep.compile_model(source, tmp_path / "ours.onnx", soc_model=57)
    theirs, ours = (
        {entry.key: entry.value for entry in onnx.load(tmp_path / name).metadata_props}
        for name in ("m_ctx.onnx", "ours.onnx")
    )
    key = "ep_compatibility_info.QNNExecutionProvider"
    assert ours[key] == ours[f"ep_compatibility_info.{qnn_ep.get_ep_name()}"] == theirs[key]


def test_qualcomms_file_for_several_chips_is_understood(tmp_path):
    source = quantized_cnn().save(tmp_path / "m.onnx")
    qualcomm_session(source, {"ep.context_enable": 1}, soc_model="60,57")
    with pytest.raises(qnn_ep.InputError, match=r"has binaries for .*SM8650.*emulator loads no"):
        open_session(tmp_path / "m_ctx.onnx", allow_cpu=True)


def test_the_session_keys_write_a_model(tmp_path, backend):
    m = quantized_cnn()
    config = {"ep.context_enable": 1, "ep.context_node_name_prefix": "part1_"}
    direct = open_session(m.save(tmp_path / "m.onnx"), config=config, backend_type=backend)
    assert_same(open_session(tmp_path / "m_ctx.onnx", backend_type=backend), direct, m.feed)
    (node,) = onnx.load(tmp_path / "m_ctx.onnx").graph.node
    assert onnx.helper.get_node_attr_value(node, "partition_name").startswith(b"part1_")


@pytest.mark.parametrize("embed", [False, True])
def test_model_compiler(tmp_path, embed):
    qnn_ep.register()
    m, options = encoder(), ort.SessionOptions()
    devices = [d for d in ort.get_ep_devices() if d.ep_name == qnn_ep.get_ep_name()]
    options.add_provider_for_devices(devices, {})
    compiler = ort.ModelCompiler(options, m.bytes(), embed_compiled_data_into_model=embed)
    compiler.compile_to_file(str(tmp_path / "ctx.onnx"))
    assert_outputs(open_session(tmp_path / "ctx.onnx"), m.feed, reference(m))


def test_an_edge_that_only_our_host_could_convert_stays_on_the_cpu(tmp_path):
    m = Model()
    m.MatMul(m.Cast(m.input(normal(4, 8).astype("f8")), to=1, name="narrow"), normal(8, 8))
    result = qnn_ep.compile_model(m.save(tmp_path / "m.onnx"), tmp_path / "ctx.onnx")
    assert list(result.cpu_nodes) == ["narrow"]
    assert_outputs(qualcomm_session(tmp_path / "ctx.onnx"), m.feed, reference(m))


def compile_as_a_group(folder, models):
    for index, m in enumerate(models):
        last = int(m is models[-1])
        config = {
            "ep.context_enable": 1,
            "ep.share_ep_contexts": 1,
            "ep.stop_share_ep_contexts": last,
        }
        open_session(m.save(folder / f"m{index}.onnx"), config=config)
    (binary,) = folder.glob("*.bin")
    return binary


def test_a_group_of_models_stores_its_weights_once(tmp_path):
    weights = normal(512, 512, scale=0.05)
    binary = compile_as_a_group(
        tmp_path, [single("MatMul", normal(n, 512), weights) for n in (4, 8)]
    )
    assert binary.stat().st_size < 1.5 * weights.astype("f2").nbytes
    with pytest.raises(qnn_ep.InputError, match="Shared weights buffer isn't supported"):
        open_session(tmp_path / "m0_ctx.onnx")  # Only a device loads shared weights.


@pytest.mark.parametrize("open_on", [open_session, qualcomm_session])
def test_a_group_of_models_runs_from_one_binary(tmp_path, open_on):
    models = [single("Tanh", normal(4, 8)), single("Sigmoid", normal(3))]
    compile_as_a_group(tmp_path, models)
    paths = [tmp_path / f"m{index}_ctx.onnx" for index in range(2)]
    sessions = [open_on(path, config={"ep.share_ep_contexts": 1}) for path in paths]
    for m, session in zip(models, sessions, strict=True):
        assert_outputs(session, m.feed, reference(m))


def edit_attributes(path, **values):
    model = onnx.load(path)
    for attribute in model.graph.node[0].attribute:
        attribute.s = values.get(attribute.name, attribute.s) or attribute.s
        if attribute.type != attribute.STRING:
            attribute.ClearField("s")
    onnx.save(model, path)


@pytest.mark.parametrize("notes", [None, b"by another tool"], ids=["ours", "theirs"])
def test_a_truncated_binary(compiled, notes):
    _, model, binary = compiled
    edit_attributes(model, notes=notes)
    binary.write_bytes(binary.read_bytes()[:-100])
    with pytest.raises(qnn_ep.InputError, match=r"m_ctx_qnn\.bin' is truncated"):
        open_session(model)


def test_a_damaged_binary(compiled):
    _, model, binary = compiled
    data = bytearray(binary.read_bytes())
    data[len(data) // 2] ^= 1
    binary.write_bytes(data)
    with pytest.raises(qnn_ep.InputError, match="wrong checksum"):
        open_session(model)


def test_a_binary_that_cannot_be_read_and_is_from_a_newer_sdk(compiled):
    _, model, binary = compiled
    edit_attributes(model, notes=b"-", ep_sdk_version=b"v9.1.0")
    binary.write_bytes(b"\x07" * 4096)
    with pytest.raises(qnn_ep.InputError, match=r"SDK v9\.1\.0, which is newer"):
        open_session(model)


def test_a_binary_for_another_backend(compiled, cpu_backend):
    with pytest.raises(qnn_ep.InputError, match="set backend_type=htp"):
        open_session(compiled[1], backend_type="cpu")


@pytest.mark.parametrize("way", ["../moved.bin", "..\\moved.bin", "absolute", "link"])
def test_a_path_that_leads_out_of_the_folder(compiled, way):
    _, model, binary = compiled
    moved = shutil.move(binary, model.parent.parent / "moved.bin")
    if way == "link":
        binary.symlink_to(moved)
    else:
        edit_attributes(model, ep_cache_context=bytes(moved) if way == "absolute" else way.encode())
    with pytest.raises(qnn_ep.InputError, match="outside the model's folder"):
        open_session(model)


def test_attributes_beyond_the_limits(compiled):
    m, model, _ = compiled
    edit_attributes(model, notes=b"[" * 10**6)
    assert_outputs(open_session(model), m.feed, reference(m))
    edit_attributes(model, ep_cache_context=b"a" * 10**6)
    with pytest.raises(qnn_ep.InputError, match="is no path"):
        open_session(model)


def test_a_model_given_as_bytes_needs_its_path(compiled):
    m, model, _ = compiled
    with pytest.raises(qnn_ep.InputError, match=r"ep\.context_file_path"):
        open_session(model.read_bytes())
    session = open_session(model.read_bytes(), config={"ep.context_file_path": model})
    assert_outputs(session, m.feed, reference(m))


def test_a_failed_compile_leaves_the_earlier_files(compiled, tmp_path):
    _, model, _ = compiled
    before = {file: file.read_bytes() for file in model.parent.iterdir()}
    with pytest.raises(qnn_ep.BackendError, match="'middle'"):
        qnn_ep.compile_model(tmp_path / "m.onnx", model, allow_cpu=False, cpu_nodes="middle")
    with pytest.raises(qnn_ep.Error, match="exists"):
        open_session(
            tmp_path / "m.onnx",
            config={"ep.context_enable": 1, "ep.context_file_path": model},
            soc_model=57,
        )
    assert {file: file.read_bytes() for file in model.parent.iterdir()} == before


def test_external_data(tmp_path):
    m, source = encoder(), tmp_path / "m.onnx"
    onnx.save(m.proto(), source, save_as_external_data=True, size_threshold=100, location="m.data")
    result = qnn_ep.compile_model(source, tmp_path / "out" / "ctx.onnx", cpu_nodes="project")
    (tmp_path / "m.data").unlink()
    assert_outputs(open_session(result.files[0], allow_cpu=True), m.feed, reference(m))


@pytest.mark.parametrize("late", [False, True], ids=["from the start", "late"])
@pytest.mark.parametrize("embed", [False, True])
def test_a_compiled_model_is_recorded_and_replayed(tmp_path, embed, late):
    m, out = encoder(), tmp_path / "ctx.onnx"
    qnn_ep.compile_model(m.save(tmp_path / "m.onnx"), out, embed=embed)
    session = open_session(out) if late else None
    with qnn_ep.record(tmp_path / "dump"):
        assert_outputs(session or open_session(out), m.feed, reference(m))
    done = command("replay", tmp_path / "dump")
    assert (done.returncode, "runs: 1" in done.stdout) == (0, True), done.stdout + done.stderr


def dynamic_model(path):
    m = Model()
    m.MatMul(m.input(normal(3, 8), shape=["batch", 8]), normal(8, 8))
    m.save(path)
    return m


def test_the_command_compiles_for_several_chips(tmp_path):
    m = dynamic_model(tmp_path / "m.onnx")
    arguments = ["--soc", "sm8650", "--soc", "69", "--dim", "batch=3", "--out", "c.onnx", "--json"]
    done = command("compile", "m.onnx", *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    files = [each["files"][0] for each in json.loads(done.stdout)["compiled"]]
    assert files == ["c_SM8650.onnx", "c_SM8750.onnx"]
    for file, soc in zip(files, (57, 69), strict=True):
        assert_outputs(open_session(tmp_path / file, soc_model=soc), m.feed, reference(m))


def test_the_command_names_the_dimensions_that_are_missing(tmp_path):
    dynamic_model(tmp_path / "m.onnx")
    done = command("compile", "m.onnx", cwd=tmp_path)
    assert (done.returncode, "add --dim batch=SIZE" in done.stderr) == (2, True)


def test_a_group_that_never_ended_does_not_spoil_the_next(tmp_path):
    models = [single("MatMul", normal(4, 8), normal(8, width)) for width in (8, 16)]
    config = {"ep.context_enable": 1, "ep.share_ep_contexts": 1}
    open_session(models[0].save(tmp_path / "abandoned.onnx"), config=config)
    (tmp_path / "next").mkdir()
    with pytest.warns(qnn_ep.QnnWarning, match="never had ep.stop_share_ep_contexts"):
        compile_as_a_group(tmp_path / "next", models[1:])
    for m, path in zip(models, ("abandoned_ctx.onnx", "next/m0_ctx.onnx"), strict=True):
        assert_outputs(open_session(tmp_path / path), m.feed, reference(m))


def test_the_binary_is_found_when_weights_are_looked_up_in_another_folder(compiled, tmp_path):
    m, path, _ = compiled
    config = {
        "session.model_external_initializers_file_folder_path": tmp_path,
        "ep.context_file_path": path,
    }
    assert_outputs(open_session(path.read_bytes(), config=config), m.feed, reference(m))


def test_a_model_for_a_chip_with_other_memory_does_not_break_an_open_session(tmp_path):
    m = quantized_cnn()
    assert not command("compile", m.save(tmp_path / "m.onnx"), "--soc", "SM8350").returncode
    session = open_session(m)
    before = session.run(None, m.feed)
    with pytest.raises(qnn_ep.OptionError, match="would break the open one"):
        open_session(tmp_path / "m_ctx.onnx", allow_cpu=True)
    np.testing.assert_array_equal(session.run(None, m.feed), before)
