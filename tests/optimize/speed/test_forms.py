"""Rooflines, and which forms of a layer are kept. Engines are really built, and a script times them."""

import time
from dataclasses import replace

import models
import onnx_ir as ir
import pytest
from spoiling import Spoilt, compiler, with_rule

import trtsmith
from trtsmith.core.threads import raise_if_stopped
from trtsmith.formats.records import Work
from trtsmith.graph.tidy import tidy
from trtsmith.optimize.driver import Driver
from trtsmith.optimize.outcome import Fitted
from trtsmith.optimize.speed import tuning
from trtsmith.optimize.speed.clock import Clock, timed_cases
from trtsmith.optimize.speed.roofline import Limits, work_of
from trtsmith.passes.rewrites import apply_rewrites, rewrites

LIMITS = Limits(operations=1e12, bytes=1e11)


def grouped(size=8):
    """Two depthwise layers that are alike, and a grouped one."""
    return models.save(
        f"""(float[N,64,{size},{size}] x) => (float[N,64,{size},{size}] y) {{
            a = Conv <group = 64, pads = [1, 1, 1, 1]> (x, wa)  r = Relu(a)
            b = Conv <group = 64, pads = [1, 1, 1, 1]> (r, wb)
            y = Conv <group = 2> (b, wy)
        }}""",
        wa=models.random(64, 1, 3, 3, seed=1, scale=0.3),
        wb=models.random(64, 1, 3, 3, seed=2, scale=0.3),
        wy=models.random(64, 32, 1, 1, seed=3, scale=0.2),
    )


def test_a_roofline_is_the_slower_of_computing_and_moving():
    work = work_of(tidy(ir.load(grouped())), {"x": (2, 64, 8, 8)})
    assert work["y_node"] == Work(2 * 8192 * 32, 2 * 8192, 2048)
    heavy = {"a": Work(10**9, 10**6, 0), "b": Work(10**6, 10**8, 10**8)}
    assert LIMITS.seconds(["a"], heavy, "fp16") == pytest.approx(1e-3)
    assert LIMITS.seconds(["a"], heavy, "fp32", scale=2) == pytest.approx(4e-3)
    assert LIMITS.seconds(["a", "b"], heavy, "fp16", scale=3) == pytest.approx(8e-3)
    assert LIMITS.seconds(["other"], heavy, "fp16") is None


class Scripted(Clock):
    """A convolution's time follows from its groups. Exact profiles help only at batch 1."""

    def __init__(self, by_groups, whole=None):
        self.by_groups, self.whole, self.parts = by_groups, whole or by_groups, 0

    def seconds(self, graph, table):
        groups = (n.attributes.get_int("group", 1) for n in graph.graph if n.op_type == "Conv")
        return sum(table[count] for count in groups) / 1e3

    def device_seconds(self, compiler, engine, runs):
        exact = [profile["x"][0].opt for profile in engine.recipe.exact_profiles]
        gains = (0.5 if c.shapes["x"][0] == 1 and 1 in exact else 1 for c in timed_cases(compiler))
        return [[gain * self.seconds(engine.graph, self.whole)] * runs for gain in gains]

    def layer_seconds(self, compiler, engine, case):
        return [(["a_node", "r_node"], "", 1e-3), (["b_node"], "", 1e-3), (["y_node"], "", 3e-6)]

    def part_seconds(self, runner, part):
        self.parts += 1
        return [self.seconds(part.graph, self.by_groups)]

    def limits(self, compiler):
        return LIMITS


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTSMITH_CACHE", str(tmp_path / "cache"))

    def tune(*clocks, source=None, **options):
        with compiler(
            source or grouped(), lambda graph, _: Spoilt(graph, lambda _: False), **options
        ) as made:
            start, made.compiler.spec = (
                Fitted(made.compile("fp16"), None),
                replace(made.spec, layer_seconds=1e5),
            )
            drivers = (Driver(made.model, made.spec, made.compiler) for _ in clocks)
            return [
                tuning.speed_up(d, start, clock) for d, clock in zip(drivers, clocks, strict=True)
            ]

    return tune


def test_the_fastest_form_is_timed_once_kept_cached_and_confirmed_on_the_whole(tuned):
    first, again = Scripted({64: 1, 2: 0.5, 1: 0.7}), Scripted({}, whole={64: 1, 2: 1.5, 1: 1})
    won, lost = tuned(first, again, batch=2)
    assert won.outcome.recipe.rewrites == {"wide-groups": ["a_node", "b_node"]}
    assert won.outcome.verification.passed
    assert (first.parts, again.parts) == (3, 0)  # The layer at its roofline is left alone.
    assert "wide-groups for 'a_node' and 1 like it" in [t.option for t in won.trials if t.kept]
    assert (
        apply_rewrites(won.outcome.typed, won.outcome.recipe.rewrites)[1]
        == won.outcome.recipe.rewrites
    )
    assert lost.outcome.recipe.rewrites == {} and "slower" in lost.trials[-1].reason


def in_groups_of_8():
    return models.save(
        "(float[N,64,8,8] x) => (float[N,64,8,8] a) { a = Conv <group = 8, pads = [1, 1, 1, 1]> (x, w) }",
        w=models.random(64, 8, 3, 3, scale=0.1),
    )


@pytest.mark.parametrize(("merged", "rules"), [(1.02, ["small-groups"]), (1.2, [])])
def test_a_default_rule_goes_only_where_it_clearly_loses(tuned, merged, rules):
    source = in_groups_of_8()
    (fitted,) = tuned(
        Scripted({8: 1, 2: 2, 1: merged}, {8: 1, 1: 0.5 if rules else 2}), source=source, batch=2
    )
    assert list(fitted.outcome.recipe.rewrites) == rules
    assert ("the fastest rewrite of each layer" in [t.option for t in fitted.trials]) == (not rules)


@pytest.mark.parametrize(("merged", "rules"), [(0.5, ["small-groups"]), (2, [])])
def test_by_default_an_engine_is_only_timed_against_its_plain_graph(monkeypatch, merged, rules):
    monkeypatch.setattr(tuning, "_LEAST_OPERATIONS", 0)
    clock = Scripted({8: 1, 1: merged})
    with compiler(in_groups_of_8(), lambda g, _: Spoilt(g, lambda _: False), batch=2) as made:
        fitted = made.search.fastest(None, clock)
    assert list(fitted.outcome.recipe.rewrites) == rules and fitted.outcome.verification.passed
    assert [trial.option for trial in fitted.trials] == ["no rewrites"] and clock.parts == 0


def test_a_wrong_form_is_never_kept_and_idle_exact_profiles_go(tuned, monkeypatch):
    with_rule(
        monkeypatch,
        rewrites(),
        "wide-groups",
        lambda n, add: add("Abs", n.inputs[0]) if n.op_type == "Conv" else None,
    )
    clock = Scripted({64: 1, 2: 1, 1: 1})
    clock.part_seconds = lambda _, part: [1e-6 + clock.seconds(part.graph, clock.by_groups)]
    (fitted,) = tuned(clock, batch="1:2:2")
    assert (
        fitted.outcome.recipe.rewrites == {} and "misses the tolerance" in fitted.trials[-3].reason
    )
    assert [profile["x"][0].opt for profile in fitted.outcome.plan.profiles[1:]] == [1]


@pytest.mark.alone
def test_slow_forms_do_not_keep_the_engine_from_being_held_to_its_plain_graph(monkeypatch):
    def never_ending(*_):
        while True:
            raise_if_stopped()
            time.sleep(0.05)

    monkeypatch.setattr("trtsmith.optimize.speed.rivals.fastest_forms", never_ending)
    monkeypatch.setattr("trtsmith.optimize.compiler.room_for", lambda _: 2)
    with compiler(
        in_groups_of_8(), lambda g, _: Spoilt(g, lambda _: False), batch=2, layer_seconds=12
    ) as made:
        start = Fitted(made.compile("fp16"), None)
        fitted = tuning.speed_up(made.driver, start, Scripted({8: 1, 1: 2}))
    assert start.outcome.recipe.rewrites and not fitted.outcome.recipe.rewrites
    assert "time budget was spent" in fitted.trials[0].reason


@pytest.mark.gpu
@pytest.mark.alone
def test_on_a_gpu_forms_are_timed_and_layers_have_rooflines():
    result = trtsmith.build(grouped(96), "m.engine", batch="1:8:8", layer_seconds=60)
    assert result.verification.engine_executed
    assert any(t.device_ms and t.option.startswith("dense-groups") for t in result.trials)
    layers = trtsmith.bench("m.engine", batches=[8], layers=True, seconds=0.1).rows[0].layers
    assert any(0 < (layer.roofline_ms or 0) <= layer.ms for layer in layers)
