import gc

import psutil
import pytest

from trtsmith.formats.options.commands import BuildSpec
from trtsmith.frontends.hub.opening import resolve
from trtsmith.frontends.sources.hosting import Host

pytestmark = pytest.mark.frameworks


def test_the_process_that_read_a_models_settings_loads_it_or_ends_with_it():
    pytest.importorskip("transformers")
    pytest.importorskip("saved_models").bert("m")
    before = _children()
    used, unused = (resolve("m", BuildSpec())[0] for _ in range(2))
    assert len(waiting := _children() - before) == 2
    host = Host(used, None, None, {})
    assert _children() - before == waiting and "PyTorch" in host.call("describe")[0]
    del unused
    gc.collect()
    assert len(_children() - before) == 1
    host.close()
    assert not _children() - before


def _children():
    return {each.pid for each in psutil.Process().children()}
