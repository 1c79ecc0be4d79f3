import json
from pathlib import Path

from trtsmith.formats.manifest import Manifest

RELEASED = Path(__file__).parents[1] / "fixtures/edcc3db/m.engine.json"


def test_one_edited_by_hand_needs_no_key_that_only_informs():
    document = json.loads(RELEASED.read_text()) | {"owner": "José"}
    for key in ("trtsmith", "narrow_share", "repairs", "trials", "notes"):
        del document[key]
    document["verification"] = {"engine_executed": False, "tolerance": 1}
    text = json.dumps(document, indent=2, ensure_ascii=False)
    Path("m.engine.json").write_text(text, "utf-8-sig", newline="\r\n")
    manifest = Manifest.read(Path("m.engine"), document["plan"]["sha256"])
    assert (manifest.document, manifest.verification["tolerance"]) == (document, 1)
