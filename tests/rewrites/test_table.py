import runpy
from pathlib import Path

import pytest
from support import normal, open_session, single

from qnn_ep import OptionError
from qnn_ep.rewrites import REWRITES, chosen


def names(*given):
    return [rewrite.name for rewrite in chosen(given)]


def test_the_later_name_holds():
    assert names("-all") == []
    assert names("-all", "tile_rows") == ["tile_rows"]
    assert names("tile_rows", "-all") == []
    assert names("all") == [rewrite.name for rewrite in REWRITES]
    assert set(names()) - set(names("-tile_rows")) == {"tile_rows"}


def test_a_misspelt_name_is_an_error():
    with pytest.raises(OptionError, match=r"'-tile_row' for option 'rewrites'.*'tile_rows'"):
        open_session(single("Relu", normal(4)), rewrites="-tile_row")


def test_the_manual_has_the_current_table():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "generate_rewrites.py"))
    assert script["render"]() == script["PAGE"].read_text(encoding="utf-8")
