import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import Model, check, normal, open_session, plan_of, python, qnn_ops, single

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.provider.store.cache import Cache
from qnn_ep.provider.store.fingerprint import file_state, package_state
from qnn_ep.saver.replay import replay


def model(seed=0, alpha=0.5, shape=None):
    m = Model()
    x = m.MatMul(m.input(normal(4, 64), shape=shape), normal(64, 64, seed=seed))
    m.MatMul(m.Neg(m.Elu(x, alpha=alpha), name="middle"), normal(64, 8))
    return m


def was_cached(session):
    """A planner is made only when there is something to compile."""
    return "_planner" not in vars(provider_of(session)._planning)


def test_a_second_session_loads_the_same_plan(tmp_path, backend):
    options = {"cache_dir": tmp_path / "new", "cpu_nodes": "middle", "backend_type": backend}
    cold, warm = (check(model(), allow_cpu=True, **options) for _ in range(2))
    assert (was_cached(cold), was_cached(warm)) == (False, True)
    assert qnn_ops(warm) == qnn_ops(cold)
    assert list(map(str, plan_of(warm).refusals)) == list(map(str, plan_of(cold).refusals))


def test_shape_variants_are_cached(tmp_path):
    runs = [was_cached(check(model(shape=["n", 64]), cache_dir=tmp_path)) for _ in range(2)]
    assert runs == [False, True]


@pytest.mark.parametrize(
    ("change", "options"), [({"seed": 1}, {}), ({"alpha": 0.25}, {}), ({}, {"soc_model": 57})]
)
def test_weights_attributes_and_options_are_in_the_key(tmp_path, change, options):
    check(model(), cache_dir=tmp_path)
    assert not was_cached(check(model(**change), cache_dir=tmp_path, **options))


def negate(b, x):
    return b.onnx.Mul(x, b.scalar(-1, like=x))


def test_a_users_builder_without_a_version_bypasses_the_cache(tmp_path, user_builder):
    check(model(), cache_dir=tmp_path)
    user_builder("Neg")(negate)
    with pytest.warns(qnn_ep.QnnWarning, match="builder for Neg has no version"):
        assert not any(was_cached(check(model(), cache_dir=tmp_path)) for _ in range(2))
    assert len(list(tmp_path.iterdir())) == 1


def test_the_version_of_a_users_builder_is_in_the_key(tmp_path, user_builder, monkeypatch):
    check(model(), cache_dir=tmp_path)
    user_builder("Neg")(negate)
    for version in ("1", "2"):
        monkeypatch.setattr(negate, "version", version, raising=False)
        assert [was_cached(check(model(), cache_dir=tmp_path)) for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    "damage",
    [lambda d: b"", lambda d: d[:-1], lambda d: d[:9000] + b"x" + d[9001:], lambda d: d[1:]],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    check(model(), cache_dir=tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [was_cached(check(model(), cache_dir=tmp_path)) for _ in range(2)] == [False, True]


def test_a_folder_that_cannot_be_written_is_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(qnn_ep.QnnWarning, match="cache_dir is not used"):
        check(model(), cache_dir=tmp_path / "file")


def test_processes_share_a_cache(tmp_path):
    code = """
        import sys
        from support import check, normal, single
        for _ in range(3):
            check(single("MatMul", normal(4, 64), normal(64, 64)), cache_dir=sys.argv[1])
    """
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: python(code, tmp_path), range(3)))
    assert len(list(tmp_path.iterdir())) == 1


def test_recording_works_after_the_cache_was_deleted(tmp_path):
    m = model()
    check(m, cache_dir=tmp_path / "cache")
    warm = check(m, cache_dir=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    with qnn_ep.record(tmp_path / "dump"):
        warm.run(None, m.feed)
    assert replay(tmp_path / "dump").ok


def test_the_least_recently_used_entry_is_evicted(tmp_path):
    def opened(seed):
        m = single("MatMul", normal(4, 512), normal(512, 384, seed=seed, scale=0.05))
        return was_cached(check(m, cache_dir=tmp_path, cache_limit_mb=1))

    (tmp_path / "notes.qnn").write_bytes(bytes(2 << 20))
    assert [opened(seed) for seed in (0, 1, 0, 2, 0, 1)] == [False, False, True, False, True, False]
    assert len(list(tmp_path.iterdir())) == 3
    assert (tmp_path / "notes.qnn").exists()


def test_only_abandoned_partial_files_are_cleared(tmp_path):
    old, growing = (tmp_path / f".{'a' * 64}.qnn.{number}.partial" for number in (1, 2))
    old.touch()
    growing.touch()
    os.utime(old, (0, 0))
    check(model(), cache_dir=tmp_path)
    assert (old.exists(), growing.exists()) == (False, True)


def test_a_note_is_any_json(tmp_path):
    opened = open_session(model(), cache_dir=tmp_path, verify="off")

    def partition():
        session = provider_of(opened)
        plan = session.plans[0]
        stored = Cache(tmp_path, session.connection.backend, []).stored(plan.entry, plan.graph)
        return stored.partitions[0]

    first, notes = partition(), [{"steps": [1, None, "a\nb"]}, {"steps": []}]
    for note in notes:
        first.add_note(note)
    assert partition().notes == notes


def test_every_source_file_of_the_package_is_in_the_key():
    assert str(file_state(qnn_ep.__file__)) in package_state()
