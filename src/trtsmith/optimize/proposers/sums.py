"""Answers an engine that rounds worse than its graph with sums in FP32, which cost little."""

import logging
from collections.abc import Iterator

import onnx_ir as ir

from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Workaround
from trtsmith.graph.names import source_of
from trtsmith.optimize.driver import Driver, Proposer
from trtsmith.optimize.outcome import Outcome
from trtsmith.optimize.proposers.missed_call import MissedCall
from trtsmith.optimize.proposers.workarounds import Workarounds
from trtsmith.passes.precision.arithmetic import Arithmetic
from trtsmith.passes.workarounds.spellings import widen
from trtsmith.passes.workarounds.sums import PRODUCTS, sum_in_fp32

log = logging.getLogger(__name__)

_MOST_WIDENED = 0.05  # Of the arithmetic. A convolution between casts takes three times as long.
_LEAST_GAIN = 0.1  # Of the miss. A step that gains less is taken back.


class WiderSums(Proposer):
    """The emulation sums in FP32, so only an engine can show the need."""

    def __init__(self, driver: Driver, workarounds: Workarounds) -> None:
        self._driver, self._workarounds = driver, workarounds
        self._tried: set[tuple[str, Workaround]] = set()  # With their precisions.
        self._before: Outcome | None = None  # What the last step was to mend.

    def propose(self, last: Outcome) -> Recipe | None:
        before, self._before, model = self._before, None, self._driver.model
        if before and before.miss and not _gains(last, before.miss._excess):
            return self._workarounds.keeping(before, before.recipe.workarounds)
        if not ((miss := last.miss) and miss.engine_executed and model.runnable):
            return None
        precision = last.recipe.types.precision
        fresh = [step for step in self._steps(last) if (precision, step[0]) not in self._tried]
        call = MissedCall(model.reference, last, miss)
        if not fresh or call.beyond_rounding or not call.emulated(last.graph).passed:
            return None
        log.info("The engine rounds worse than its graph, so more of its sums get FP32")
        self._tried.add((precision, fresh[0][0]))
        self._before = last
        return self._workarounds.keeping(last, (*last.recipe.workarounds, *fresh[0]))

    def _steps(self, last: Outcome) -> Iterator[tuple[Workaround, ...]]:
        """First come the products with weights, and then those of attention, which may be fused."""
        narrow = [n for n in last.graph.graph if n.outputs[0].dtype == ir.DataType.FLOAT16]
        products = [node for node in narrow if node.op_type in PRODUCTS]
        weighted = [n for n in products if any(v and v.const_value is not None for v in n.inputs)]
        convolutions = [node for node in narrow if node.op_type == "Conv"]
        if convolutions and self._share(last, convolutions) > _MOST_WIDENED:
            convolutions = []
        for step in (
            {sum_in_fp32.name: weighted, widen.name: convolutions},
            {sum_in_fp32.name: [node for node in products if node not in weighted]},
        ):
            named = {way: tuple(str(node.name) for node in nodes) for way, nodes in step.items()}
            if edits := tuple(Workaround(way, nodes, "") for way, nodes in named.items() if nodes):
                yield edits

    def _share(self, last: Outcome, nodes: list[ir.Node]) -> float:
        model, precision = self._driver.model, last.recipe.types.precision
        work = Arithmetic(last.graphs.in_floats(precision)[0], precision, model.reference, True)
        return work.share({source_of(str(node.name), work.nodes) for node in nodes} & {*work.nodes})


def _gains(last: Outcome, excess: float) -> bool:
    return last.passed or bool(last.miss and last.miss._excess < (1 - _LEAST_GAIN) * excess)
