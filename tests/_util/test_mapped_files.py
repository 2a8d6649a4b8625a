import mmap

import numpy as np
import psutil

from qnn_ep._util.mapped_files import drop_pages


def test_pages_that_were_only_read_are_given_back_and_written_ones_stay(tmp_path):
    arrays = []
    for name in ("read", "written"):
        (tmp_path / name).write_bytes(b"\1" * (1 << 20))
        with (tmp_path / name).open("rb") as file:
            arrays.append(np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), "u1"))
    arrays[1][0] = 2
    sums = [x.sum() for x in arrays]
    drop_pages(tmp_path.iterdir())
    resident = {x.path: x.rss for x in psutil.Process().memory_maps()}
    assert [resident[str(tmp_path / name)] for name in ("read", "written")] == [0, 1 << 20]
    assert [x.sum() for x in arrays] == sums
