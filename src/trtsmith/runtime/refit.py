"""A plan without its weights gets them from the graph that it was built from."""

import logging
from pathlib import Path
from typing import Any

from trtsmith.errors import InputError
from trtsmith.formats.planfile import PlanFile, weights_hash, weights_path
from trtsmith.runtime.tensorrt.flavour import TensorRT

log = logging.getLogger(__name__)


def restore_weights(trt: TensorRT, engine: Any, plan: PlanFile) -> None:
    """Refit a stripped engine, which would otherwise run and give nonsense."""
    recorded, graph = plan.manifest and plan.manifest.stripped_weights, weights_path(plan.path)
    if not (recorded or (plan.manifest is None and _seems_stripped(trt, engine, graph))):
        return
    if not graph.is_file() or (recorded and recorded != weights_hash(graph)):
        raise InputError(
            f"The engine has no weights of its own, and '{graph}' is missing or has changed. "
            "Copy the graph that it was built with there."
        )
    if not recorded:
        log.warning("The plan has no manifest, so its weights in '%s' are unchecked.", graph)
    refitter = trt.api.Refitter(engine, trt.logger)
    reader = trt.api.OnnxParserRefitter(refitter, trt.logger)
    if str(graph).isascii():  # On Windows the parser cannot open every other path.
        read = reader.refit_from_file(str(graph))
    else:
        read = reader.refit_from_bytes(graph.read_bytes(), str(graph))
    if not (read and refitter.refit_cuda_engine()):
        raise InputError(
            f"The weights in '{graph}' do not fit the engine: {trt.take_errors()} Build it again."
        )


def _seems_stripped(trt: TensorRT, engine: Any, graph: Path) -> bool:
    if not engine.refittable:
        return False
    if hasattr(engine, "get_engine_stat"):  # It answers -1 for a whole plan.
        return engine.get_engine_stat(trt.api.EngineStat.STRIPPED_WEIGHTS_SIZE) >= 0
    log.warning("%s cannot tell whether the plan is stripped. Restore its manifest.", trt.title)
    return graph.is_file() or bool(trt.api.Refitter(engine, trt.logger).get_missing_weights())
