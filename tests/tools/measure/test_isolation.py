import os
import time
import warnings

import pytest

from qnn_ep import OptionError, QnnWarning
from qnn_ep.options import parse_options
from qnn_ep.tools.measure.isolation import ChildDied, child_process


def test_one_child_serves_until_it_dies_and_then_another():
    with child_process() as child:
        first = child.call(os.getpid)
        with pytest.warns(QnnWarning, match="from the child"):
            child.call(warnings.warn, "from the child", QnnWarning)
        with pytest.raises(OptionError, match="unknown option 'nope'"):
            child.call(parse_options, {"nope": 1})
        assert child.call(os.getpid) == first != os.getpid()
        with pytest.raises(ChildDied, match="exit status 3"):
            child.call(os._exit, 3)
        assert child.call(os.getpid) != first
        with pytest.raises(ChildDied, match=r"no result after 0\.2 s"):
            child.call(time.sleep, 60, seconds=0.2)
