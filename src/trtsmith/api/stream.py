import contextlib
import logging
from collections.abc import Generator
from typing import Any

from trtsmith.api.load import load
from trtsmith.core.files import PathLike
from trtsmith.errors import InputError
from trtsmith.formats.options.commands import StreamSpec
from trtsmith.formats.options.options import takes
from trtsmith.runtime.generator import TextGenerator
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.generating.answers import Answers
from trtsmith.tasks.generating.items import as_items
from trtsmith.tasks.results.answers import Answerer
from trtsmith.tasks.results.calls import finished_calls, open_run_data
from trtsmith.tasks.results.decoders import with_its_decoder

log = logging.getLogger(__name__)


@takes(StreamSpec)
def stream(
    model: PathLike | Runner, data: Any, **options: Any
) -> Generator[dict[str, Any], None, None]:
    """Yield the answer for each picture, frame or row of `data`, in order and in bounded memory.

    Each is the dict that `run` writes as JSON, but that masks and outputs that are not decoded stay
    NumPy arrays. `model` is a file, or what `load` returned, which then stays open. A list of
    iterables of frames stands for cameras, which are read at once.
    """
    spec = StreamSpec.of(options)
    if isinstance(model, Runner) and (spec.device is not None or spec.plugins or spec.sizes):
        raise InputError(
            "The model is loaded already. Give `device`, `plugins` and `sizes` to `load`."
        )
    return _answers(model, data, spec)


def _answers(
    model: PathLike | Runner, data: Any, spec: StreamSpec
) -> Generator[dict[str, Any], None, None]:
    with contextlib.ExitStack() as stack:
        if not isinstance(model, Runner):
            model = stack.enter_context(
                load(model, device=spec.device, plugins=spec.plugins, sizes=spec.sizes)
            )
        if isinstance(model, TextGenerator):
            yield from Answers(model._loop, spec).of(as_items(data))
            return
        data, answerer = (
            with_its_decoder(model, open_run_data(model, data, spec), spec),
            Answerer(model),
        )
        for call in stack.enter_context(contextlib.closing(finished_calls(model, data, spec))):
            yield from answerer(call)
        if data.decoders:
            log.info("Decoded by %s", " and ".join(data.decoders))
