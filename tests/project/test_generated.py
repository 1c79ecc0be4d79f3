"""What `scripts/generate` writes is up to date, and the schema fits real manifests."""

import json
import runpy
from pathlib import Path

import jsonschema
import models
import pytest

import trtsmith

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "docs/manifest.schema.json").read_text())
STORED = ["manifest-1.engine.json", "edcc3db/m.engine.json"]


def test_the_generated_files_are_up_to_date():
    for path, content in runpy.run_path(str(ROOT / "scripts/generate"))["generated"]().items():
        assert path.read_text("utf-8") == content, f"{path.name} is stale. Run scripts/generate."


def test_the_api_page_has_every_public_name_and_each_keyword_once():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert all(f"`{name}" in page for name in trtsmith.__all__)
    assert [page.count(f"| `{name}` |") for name in ("shapes", "tune", "gpu")] == [1, 1, 1]


@pytest.mark.parametrize("name", STORED)
def test_a_stored_manifest_fits_the_schema(name):
    jsonschema.validate(json.loads((ROOT / "tests/fixtures" / name).read_text()), SCHEMA)


def test_a_fresh_manifest_fits_the_schema_and_a_damaged_one_does_not():
    result = trtsmith.build(models.mlp(), "m.engine", batch="1:2:4", targets="sm86")
    document = json.loads(result.manifest_path.read_text())
    jsonschema.validate(document, SCHEMA)
    assert document.keys() == SCHEMA["$defs"]["Manifest"]["properties"].keys()
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document | {"profiles": [{"x": [[1, 2]]}]}, SCHEMA)
