import os
import signal
import subprocess
import sys

import pytest

from qnn_ep._util.files import atomic_write, put_in_place


def mode_of(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize(
    ("source", "folder", "existing", "expected"),
    [
        (0o644, 0o755, None, 0o644),
        (0o600, 0o755, None, 0o600),
        (0o640, 0o755, None, 0o640),
        (0o644, 0o700, None, 0o600),
        (0o644, 0o755, 0o600, 0o600),
        (0o644, 0o755, 0o664, 0o664),
        (0o600, 0o755, 0o644, 0o600),
    ],
    ids=lambda mode: oct(mode or 0),
)
def test_a_file_is_never_more_readable_than_its_sources(
    tmp_path, source, folder, existing, expected
):
    model, out = tmp_path / "models/m.onnx", tmp_path / "out"
    model.parent.mkdir()
    model.touch()
    model.chmod(source)
    model.parent.chmod(folder)
    if existing:
        out.touch()
        out.chmod(existing)
    umask = os.umask(0o022)
    try:
        with atomic_write(out, [model]) as partial:
            assert not mode_of(partial) & ~expected
            partial.write_bytes(b"weights")
    finally:
        os.umask(umask)
    assert mode_of(out) == expected


def test_a_file_that_is_moved_into_place_gets_the_mode_of_a_new_one(tmp_path):
    written, new, private = (tmp_path / name for name in ("written", "new", "private"))
    new.touch()
    private.touch(0o600)
    for name, source, mode in (("a", new, mode_of(new)), ("b", private, 0o600)):
        written.touch(0o400)
        put_in_place(written, tmp_path / name, [source])
        assert mode_of(tmp_path / name) == mode


def test_sigterm_ends_the_process_and_leaves_nothing(tmp_path):
    code = """if True:
        import signal
        from pathlib import Path
        from qnn_ep._util.scratch import scratch_folder
        from qnn_ep._util.files import atomic_write
        with scratch_folder() as folder, atomic_write(Path("out")) as partial:
            for file in (folder / "params.bin", partial):
                file.write_bytes(b"weights")
            signal.raise_signal(signal.SIGTERM)
    """
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment)
    assert done.returncode == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == []
