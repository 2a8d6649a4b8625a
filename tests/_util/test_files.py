import os

import pytest

from qnn_ep._util.files import atomic_write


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
