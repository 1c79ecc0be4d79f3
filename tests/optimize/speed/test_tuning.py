"""What `auto` and `--tune` choose. The engines are really built, and a scripted clock times them."""

import contextlib

import models
import pytest
from prepared import prepare
from spoiling import Made, with_rule

from trtsmith.compile.builder import Builder
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.graph.describe import precision_of
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.speed.clock import Clock
from trtsmith.passes.rewrites import rewrites


class Scripted(Clock):
    """`ms` gives an engine's time. The rounds differ by `noise`, and timing takes 100 s."""

    def __init__(self, ms, noise=0.0):
        self.ms, self.noise, self.seconds = ms, noise, 0

    def now(self):
        return self.seconds

    def device_seconds(self, compiler, engine, runs):
        self.seconds += 100
        return [[self.ms(engine) * (1 + self.noise * run / runs) / 1e3 for run in range(runs)]]


@pytest.fixture
def compiler():
    with contextlib.ExitStack() as stack:

        def make(source, **options):
            model, _, spec = prepare(source, targets="sm86", **options)
            builder = stack.enter_context(Builder(spec.part(BuilderSettings), None))
            return Made(Compiler(builder, model, spec), None)

        yield make


@pytest.mark.parametrize(
    ("times", "tolerance", "noise", "chosen"),
    [
        ({"bf16": 0.5, "fp32": 0.7}, 0.05, 0, "bf16"),
        ({"bf16": 0.5, "fp32": 0.7}, 1e-3, 0, "fp32"),  # The fastest cannot meet the tolerance.
        ({"bf16": 0.995}, 0.05, 0, "fp16"),
        ({"bf16": 0.9}, 0.05, 0.3, "fp16"),
    ],
)
def test_auto_keeps_the_fastest_that_passes_and_ignores_noise(
    compiler, times, tolerance, noise, chosen
):
    clock = Scripted(lambda engine: times.get(precision_of(engine.graph), 1), noise)
    made = compiler(models.mlp(), batch=16, precision="auto", tolerance=tolerance)
    fitted = made.search.fastest(None, clock)
    assert fitted.outcome.recipe.types.precision == precision_of(fitted.outcome.graph) == chosen
    assert [trial.option for trial in fitted.trials if trial.kept] == [chosen]


def tuned(compiler, ms, **options):
    made, clock = (
        compiler(models.residual_cnn(), batch=2, tune=True, layer_seconds=0, **options),
        Scripted(ms),
    )
    return made.search.fastest(None, clock)


def test_tuning_keeps_each_gain_and_builds_on_it(compiler):
    def ms(engine):
        streams = {0: 1.2, 4: 0.8}.get(engine.recipe.settings.aux_streams, 1)
        return streams * (1 if "channel-padding" in engine.recipe.rewrites else 0.9)

    fitted = tuned(compiler, ms, tune_seconds=1e4)
    kept = [trial.option for trial in fitted.trials if trial.kept]
    assert kept == ["the defaults", "without channel-padding", "4 auxiliary streams"]
    settings = fitted.outcome.recipe.settings
    assert list(fitted.outcome.recipe.rewrites) == ["small-map-mean"]
    assert (settings.aux_streams, settings.optimization_level) == (4, None)


def test_no_trial_starts_that_would_overrun(compiler):
    trials = tuned(compiler, lambda _: 1, tune_seconds=250).trials
    assert [trial.device_ms is not None for trial in trials] == [True] * 2 + [False] * 4


def test_a_faster_engine_that_misses_is_not_kept(compiler, monkeypatch):
    def wrong(node, add):
        return add("Abs", node.inputs[0]) if node.op_type == "Relu" else None

    with_rule(monkeypatch, rewrites(), "paired-columns", wrong)
    fitted = tuned(
        compiler, lambda engine: 0.1 if "paired-columns" in engine.recipe.rewrites else 1
    )
    assert "paired-columns" not in fitted.outcome.recipe.rewrites
    assert "misses the tolerance" in fitted.trials[1].reason
