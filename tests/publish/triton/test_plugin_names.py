from pathlib import Path

import models

import trtsmith
from trtsmith.formats.planfile import PlanFile


def test_plugins_replace_neither_the_backend_nor_each_other():
    plugins = [Path(name) for name in ("a/model.py", "a/extra.py", "b/extra.py")]
    for plugin in plugins:
        plugin.parent.mkdir(exist_ok=True)
        plugin.write_text(f"# {plugin}")
    trtsmith.build(models.mlp(), "m.engine", batch=2, plugins=plugins, targets=["sm86"])
    version = trtsmith.package("m.engine", "repo").path
    for plugin in plugins:
        plugin.unlink()
    assert "class TritonPythonModel" in (version / "model.py").read_text()
    found = PlanFile.read(plan := version / "model.engine").manifest.plugin_files(plan)
    assert [file.read_text() for file in found] == [f"# {plugin}" for plugin in plugins]
