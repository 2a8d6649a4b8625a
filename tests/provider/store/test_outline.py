import os
import time
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support import Model, normal, reference, single
from support.optimizations import U16, Net

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.ir.sqnr import sqnr


def layers(seed=0, shape=None):
    m = Model()
    x = m.MatMul(m.input(normal(4, 64), shape=shape), normal(64, 64, seed=seed), name="first")
    m.MatMul(m.Add(m.Elu(x), 0.5, name="middle"), normal(64, 8), name="last")
    return m


def quantized():
    m = Net(U16)
    m.linear(m.fed(4, 64), 64, 32)
    return m


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def opened(path, model, *, runs=True, **options):
    """The session, and whether it came from an outline. Its results are checked."""
    session = qnn_ep.session(path, cache_dir=path.parent / "cache", **options)
    if runs:
        for want, got in zip(reference(model), session.run(None, model.feed), strict=True):
            assert sqnr(want, got) > 45
    return session, provider_of(session).outline is not None


def interface(session):
    meta = session.get_modelmeta()
    fields = {name: getattr(meta, name) for name in dir(meta) if not name.startswith("_")}
    edges = session.get_inputs(), session.get_outputs()
    (state,) = (each for each in qnn_ep.state() if each.id == provider_of(session).id)
    return (
        fields,
        [[(x.name, x.type, x.shape) for x in edge] for edge in edges],
        replace(state, id=0, compilations=0, checks=0),
    )


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (layers(), {}),
        (quantized(), {}),
        (layers(), {"cpu_nodes": "middle", "keep_small_partitions": 1}),
    ],
)
def test_a_warm_session_is_like_a_cold_one(path, model, options):
    proto = model.proto()
    proto.producer_name, proto.model_version, proto.doc_string = "maker", 7, "Größe"
    onnx.helper.set_model_props(proto, {"sample_rate": "22050"})
    onnx.save(proto, path)
    (cold, was_outlined), (warm, is_outlined) = (opened(path, model, **options) for _ in range(2))
    assert (was_outlined, is_outlined) == (False, True)
    assert interface(warm) == interface(cold)
    assert provider_of(warm).nodes


def test_the_weights_are_read_until_the_check_has_passed(path):
    path.write_bytes(layers().bytes())
    found = [opened(path, layers(), runs=runs)[1] for runs in (False, True, True)]
    assert found == [False, False, True]
    assert [opened(path, layers(), runs=False, verify="off")[1] for _ in range(2)] == [False, True]
    assert not any(opened(path, layers(), verify="always")[1] for _ in range(2))


@pytest.mark.parametrize("is_external", [False, True])
def test_other_weights_are_seen_even_with_the_old_size_and_time(path, is_external):
    def save(seed, folder):
        settings = {"save_as_external_data": is_external, "location": "weights"}
        onnx.save(layers(seed).proto(), folder / path.name, **settings)
        return folder / ("weights" if is_external else path.name)

    changed = save(0, path.parent)
    time.sleep(0.05)
    assert [opened(path, layers(0))[1] for _ in range(2)] == [False, True]
    (path.parent / "new").mkdir()
    before = changed.stat()
    changed.write_bytes(save(1, path.parent / "new").read_bytes())
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not opened(path, layers(1))[1]


@pytest.mark.parametrize("suffix", ["qnn", "outline"])
@pytest.mark.parametrize("damage", [None, lambda data: data[:200] + b"\xff\0" + data[202:]])
def test_a_lost_or_damaged_file_is_rebuilt(path, suffix, damage):
    path.write_bytes(layers().bytes())
    opened(path, layers())
    (file,) = path.parent.glob(f"cache/*.{suffix}")
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    assert [opened(path, layers())[1] for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (layers(shape=["n", 64]), {}),
        (layers(), {"cpu_nodes": "last"}),
        (single("Add", np.arange(64), np.arange(64)), {}),
    ],
)
def test_a_model_whose_runs_may_need_its_weights_has_none(path, model, options):
    path.write_bytes(model.bytes())
    assert not any(opened(path, model, **options)[1] for _ in range(2))


def test_a_recording_shows_the_compilation(path):
    path.write_bytes(layers().bytes())
    opened(path, layers())
    with qnn_ep.record(path.parent / "dump"):
        assert not opened(path, layers())[1]
    assert "graphFinalize" in (path.parent / "dump/trace.jsonl").read_text()


def test_set_providers_opens_the_model_itself(path):
    model = layers()
    path.write_bytes(model.bytes())
    warm = [opened(path, model)[0] for _ in range(2)][1]
    warm.set_providers(["CPUExecutionProvider"])
    assert sqnr(reference(model)[0], warm.run(None, model.feed)[0]) > 45


def test_metadata_that_is_not_utf8_does_not_fail_the_session(path):
    proto = layers().proto()
    proto.doc_string = "Gr??e"
    path.write_bytes(proto.SerializeToString().replace(b"Gr??e", "Größe".encode("latin-1")))
    assert not any(opened(path, layers())[1] for _ in range(2))
