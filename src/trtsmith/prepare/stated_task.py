"""The metrics of the task that a model's own settings or metadata state."""

from collections.abc import Sequence

from trtsmith.formats.processor import Processor
from trtsmith.formats.processor_file import carried_processor
from trtsmith.frontends.sources.source import Source
from trtsmith.tasks.contract import stated_task
from trtsmith.tasks.steps.metadata import is_ultralytics
from trtsmith.verification.agreements import Stated

_OF_ULTRALYTICS = {"classify": "top1", "detect": "boxes"}


def stated_metrics(
    source: Source, processor: Processor | None, outputs: Sequence[str]
) -> dict[str, Stated]:
    """Return them by output."""
    metadata, processor = source.metadata, processor or carried_processor(dict(source.metadata))
    if "character" in metadata and len(outputs) == 1:  # PaddleOCR's recogniser.
        return {outputs[0]: Stated("text", decides=True)}
    if is_ultralytics(metadata) and (kind := _OF_ULTRALYTICS.get(metadata.get("task", ""))):
        return {outputs[0]: Stated(kind)}
    if not (processor and (task := stated_task(processor)) and task.counts_for(processor)):
        return {}
    named = [name for name in outputs if name in task.scores] or outputs[: len(outputs) == 1]
    return dict.fromkeys(named, Stated(task.metric, task.has_idle_rows))
