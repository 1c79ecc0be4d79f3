"""The sweep behind the support table. `outcome` raises if a wrong result is let through."""

import re
from pathlib import Path

import layers
import pytest

from trtsmith.core.children import Child, close_all
from trtsmith.frontends.sources import hosting

pytestmark = pytest.mark.frameworks

PAGE = (Path(__file__).parents[3] / "docs/support.md").read_text()
ROWS = re.search(r"\| layer \| PyTorch .*\n.*\n((?:\|.*\n)+)", PAGE)[1].splitlines()
TABLE = {
    (framework, cells[0]): cell
    for cells in ([cell.strip() for cell in row.split("|")[1:-1]] for row in ROWS)
    for framework, cell in zip(layers.TITLES, cells[1:], strict=True)
    if cell
}


@pytest.fixture(scope="module")
def converters():
    """By framework, one process for all of its layers. Starting it takes longer than a build."""
    yield (started := {})
    for child in started.values():
        del child.close
    close_all(list(started.values()))


@pytest.mark.parametrize(("framework", "row"), sorted(TABLE))
def test_each_layer_converts_rightly_or_fails_loudly_as_documented(
    framework, row, tmp_path, converters, monkeypatch
):
    def shared(task, python, start=hosting.start):
        if framework in converters and not converters[framework].alive:
            Child.close(converters.pop(framework))
        if framework not in converters:
            converters[framework] = start(task, python)
            converters[framework].close = lambda: None
        return converters[framework]

    pytest.importorskip(framework)
    monkeypatch.setattr(hosting, "start", shared)
    assert set(layers.layers_of(framework)) == {name for each, name in TABLE if each == framework}
    assert layers.outcome(framework, row, tmp_path) == TABLE[framework, row]
