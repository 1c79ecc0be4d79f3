from typing import Any

from trtsmith.core.state import refuse_state
from trtsmith.formats.options.commands import PredictSpec
from trtsmith.formats.options.groups import Generating, refuse_without_bundle
from trtsmith.runtime.generator import TextGenerator
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.data.items import parts_of, require_a_list
from trtsmith.tasks.generating.answers import Answers
from trtsmith.tasks.results.answers import Answerer, answers_of
from trtsmith.tasks.results.writers import listed


def predict(model: Runner, items: Any, options: dict[str, Any]) -> list[dict[str, Any]]:
    """Do the work of `Runner.predict`."""
    if isinstance(model, TextGenerator):
        require_a_list(items)
        return list(Answers(model._loop, PredictSpec.of(options)).of(items))
    refuse_state(model.inputs, "`predict`")
    spec, processor, answerer = PredictSpec.of(options), model._processor, Answerer(model)
    refuse_without_bundle(spec, Generating)
    if not (parts := parts_of(items, processor.reads if processor else None)):
        return []
    large = answerer.decoded.arrays if answerer.decoded else ("mask",)
    return [
        {key: value if key in large else listed(value) for key, value in answer.items()}
        for answer in answers_of(model, parts, spec)
    ]
