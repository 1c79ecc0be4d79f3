"""What `inspect` says of a bundle."""

from dataclasses import dataclass
from pathlib import Path

from trtsmith.errors import InputError
from trtsmith.formats import generation
from trtsmith.formats.bundle import read_bundle
from trtsmith.formats.options.commands import InspectSpec
from trtsmith.formats.planfile import is_plan
from trtsmith.report.inspection.engine_facts import EngineFacts, engine_facts
from trtsmith.report.inspection.graph_facts import GraphFacts, graph_facts

_FOR_EVERY_PART = {"nodes", "weight_values", "plugins"}


@dataclass(frozen=True)
class BundleFacts:
    path: Path
    task: str  # What runs the parts.
    size_bytes: int  # Of all its files.
    parts: dict[str, GraphFacts | EngineFacts]
    notes: tuple[str, ...]  # The limits of one that generates, and the settings that it ignores.
    kind: str = "bundle"


def bundle_facts(folder: Path, spec: InspectSpec) -> BundleFacts:
    given = spec.given().keys() - _FOR_EVERY_PART
    if flag := next((each.flag for each in spec.declared() if each.name in given), None):
        raise InputError(f"{flag} is for one model. Give the file of a part, in '{folder}'.")
    index, notes = read_bundle(folder), tuple[str, ...]()
    if index.task == generation.TASK:
        own = generation.read_generation(folder)
        notes = own.limits_in_words, *own.notes
    parts = {
        name: engine_facts(file, spec) if is_plan(file) else graph_facts(file, spec)
        for name, file in index.models_in(folder).items()
    }
    size = sum(each.stat().st_size for each in folder.iterdir() if each.is_file())
    return BundleFacts(folder, index.task, size, parts, notes)
