from pathlib import Path
from typing import Any

from trtsmith.core.files import PathLike, existing_file
from trtsmith.core.staging import Staging
from trtsmith.formats.bundle import is_bundle
from trtsmith.formats.options.commands import InspectSpec
from trtsmith.formats.options.options import takes
from trtsmith.formats.planfile import is_plan
from trtsmith.frontends.hub.source_files import source_files
from trtsmith.report.inspection.bundle_facts import BundleFacts, bundle_facts
from trtsmith.report.inspection.engine_facts import EngineFacts, engine_facts
from trtsmith.report.inspection.graph_facts import GraphFacts, graph_facts
from trtsmith.report.page import Page, write_page


@takes(InspectSpec)
def inspect(model: PathLike, **options: Any) -> GraphFacts | EngineFacts | BundleFacts:
    """Describe an ONNX file, an engine or a bundle, and say where its bytes go.

    The shapes are those at which arithmetic is counted.
    """
    if is_bundle(model):
        return bundle_facts(Path(model), InspectSpec.of(options))
    path, spec = existing_file(model, "model"), InspectSpec.of(options)
    models = (path, spec.source) if spec.report else ()
    read = [*(file for each in models for file in source_files(each, spec)), *spec.files("read")]
    with Staging(protect=read) as staging:
        page = staging.if_asked(spec.report)
        facts = engine_facts(path, spec) if is_plan(path) else graph_facts(path, spec)
        if page:
            write_page(page, Page(f"inspect {path.name}", facts=facts, size=facts.size))
    return facts
