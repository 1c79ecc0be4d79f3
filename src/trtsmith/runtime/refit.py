"""A plan without its weights gets them from the graph that it was built from."""

from typing import Any

from trtsmith.artifact.planfile import PlanFile, weights_hash, weights_path
from trtsmith.errors import InputError
from trtsmith.tensorrt.flavour import TensorRT


def restore_weights(trt: TensorRT, engine: Any, plan: PlanFile) -> None:
    """A stripped engine would otherwise run, and give nonsense."""
    recorded = plan.manifest and plan.manifest.stripped_weights
    if not engine.refittable:
        return
    refitter, graph = trt.api.Refitter(engine, trt.logger), weights_path(plan.path)
    if not (recorded or graph.is_file() or refitter.get_missing_weights()):
        return
    if not graph.is_file() or (recorded and recorded != weights_hash(graph)):
        raise InputError(
            f"The engine has no weights of its own, and '{graph}' is missing or has changed. "
            "Copy the graph that it was built with there."
        )
    reader = trt.api.OnnxParserRefitter(refitter, trt.logger)
    if not (reader.refit_from_file(str(graph)) and refitter.refit_cuda_engine()):
        raise InputError(
            f"The weights in '{graph}' do not fit the engine: {trt.take_errors()} Build it again."
        )
