"""An engine answers only the calls that it was verified for, of the module as it was then."""

import contextvars
import copy
import functools
import inspect
import io
import pickle
import random
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import live
import pytest
from live import Scaled, error, made, nn, noise, rehearse, torch

pytestmark = pytest.mark.frameworks

X = noise(2, 8)


@pytest.fixture
def model():
    return made(Scaled)


@pytest.fixture
def result(model):
    with rehearse(model, lambda: [model(X), model(noise(5, 8))]) as result:
        assert live.places(result) == {"": "onnxruntime"} and result.passed
        yield result


@pytest.fixture
def calls(result):
    return result.parts[0].calls


def eager(model, *args, **kwargs):
    return Scaled.forward(model, *args, **kwargs)


def test_new_values_and_shapes_within_the_range_run_on_the_engine(model, calls):
    for x in (noise(2, 8, seed=1), noise(3, 8, seed=2), noise(8, 4, seed=3).T):
        assert 0 < error(model(x), eager(model, x)) < 1e-2
    with torch.inference_mode():
        assert torch.equal(model(x=X), model(X))
    assert (calls.on_engine, calls.fallbacks) == (5, {})


def test_the_module_keeps_its_class_signature_and_weights(model, result):
    assert type(model) is Scaled
    assert inspect.signature(model.forward) == inspect.signature(made(Scaled).forward)
    assert list(model.state_dict()) == list(made(Scaled).state_dict())
    result.restore()
    assert vars(model).keys() == vars(made(Scaled)).keys()
    assert torch.equal(model(X), made(Scaled)(X))


@pytest.mark.parametrize(
    ("cause", "x", "keywords"),
    [
        ("shape", noise(8, 8), {}),
        ("shape", noise(0, 8), {}),
        ("arguments", noise(2, 3, 8), {}),
        ("arguments", X, {"negate": True}),
        ("arguments", X, {"negate": object()}),
    ],
)
def test_an_unforeseen_call_runs_the_original_and_is_logged_once(
    model, calls, caplog, cause, x, keywords
):
    for _ in range(2):
        assert torch.equal(model(x, **keywords), eager(model, x, **keywords))
    assert (calls.on_engine, calls.fallbacks) == (0, {cause: 2})
    assert caplog.text.count("falls back to PyTorch") == 1


def test_gradients_autocast_and_tracers_get_the_original(model, calls):
    twin = made(Scaled)
    with torch.enable_grad():
        for each in (model, twin):
            each(X).square().sum().backward()
        assert torch.equal(model.body[0].weight.grad, twin.body[0].weight.grad)
        model.requires_grad_(False)
        assert model(X.clone().requires_grad_()).grad_fn
        assert 0 < error(model(X), twin(X)) < 1e-2
    with torch.autocast("cpu"):
        assert torch.equal(model(X), twin(X))
    assert torch.equal(torch.vmap(model)(X[None]), torch.vmap(twin)(X[None]))
    assert torch.equal(torch.export.export(model, (X,)).module()(X), twin(X))
    assert (calls.on_engine, calls.fallbacks) == (1, {"gradients": 2, "autocast": 1, "tracing": 1})


def with_an_adapter(model, _):
    model.body[0] = nn.Sequential(model.body[0], nn.Linear(8, 8)).eval()


def transposed(model, _):
    model.body[0].weight.data = model.body[0].weight.data.T


CHANGES = {
    "in place": lambda m, _: m.body[0].weight.mul_(2),
    "one value through data": lambda m, _: m.body[0].weight.data[3, 4].add_(1),
    "through numpy": lambda m, _: m.body[0].bias.detach().numpy().fill(1),
    "new data": lambda m, _: setattr(m.body[0].weight, "data", noise(8, 8)),
    "transposed data": transposed,
    "new parameter": lambda m, _: setattr(m.body[0], "bias", nn.Parameter(noise(8))),
    "buffer": lambda m, _: m.shift.zero_(),
    "state dict": lambda m, _: m.load_state_dict(Scaled().state_dict()),
    "assigned state dict": lambda m, _: m.load_state_dict(Scaled().state_dict(), assign=True),
    "rounded": lambda m, _: m.bfloat16().float(),
    "adapter": with_an_adapter,
    "parametrization": lambda m, _: nn.utils.parametrizations.orthogonal(m.body[0]).eval(),
    "new layer": lambda m, _: m.body.append(nn.ReLU().eval()),
    "other layer": lambda m, _: m.body.__setitem__(1, nn.ReLU().eval()),
    "attribute": lambda m, _: setattr(m, "scale", 3.0),
    "nested attribute": lambda m, _: m.options["signs"].__setitem__(0, -1.0),
    "shadowed class attribute": lambda m, _: setattr(m, "offset", 1.0),
    "class attribute": lambda _, patch: patch.setattr(Scaled, "offset", 1.0),
    "global": lambda _, patch: patch.setitem(live.SETTINGS, "gain", 2.0),
    "new global": lambda _, patch: patch.setattr(live, "SETTINGS", {"gain": 2.0}),
    "library's method": lambda _, patch: patch.setattr(nn.Tanh, "forward", lambda _, x: x),
    "layer's method": lambda m, _: setattr(m.body[1], "forward", torch.sin),
    "hook": lambda m, _: m.body[0].register_forward_hook(lambda _, __, y: -y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_module_is_never_answered_by_its_old_engine(model, calls, monkeypatch, change):
    before = eager(model, X)
    model(X)
    CHANGES[change](model, monkeypatch)
    for _ in range(2):
        assert torch.equal(model(X), eager(model, X)) and not torch.equal(model(X), before)
    assert (calls.on_engine, calls.fallbacks) == (1, {"changed": 4})


def test_a_write_through_an_older_alias_is_seen(model):
    alias, array = model.body[0].weight.data, model.shift.numpy()
    with rehearse(model, lambda: [model(X), model(noise(5, 8))]) as result:
        array += 1
        assert torch.equal(model(X), eager(model, X))
        array -= 1
        model(X)
        alias.neg_()
        assert torch.equal(model(X), eager(model, X))
    assert (result.parts[0].calls.on_engine, result.parts[0].calls.fallbacks) == (1, {"changed": 2})


def test_a_write_is_seen_though_another_watch_has_sealed_the_weight_again(model, calls):
    from trtsmith.inplace.guards.watch import Watch

    model.body[0].weight.data.neg_()
    assert Watch(model.body).holds()
    assert torch.equal(model(X), eager(model, X)) and calls.fallbacks == {"changed": 1}


def test_the_engine_serves_again_once_the_module_is_as_it_was(model, calls):
    saved, first = copy.deepcopy(model.state_dict()), model(X)
    assert torch.equal(model.train()(X), eager(model, X))
    model.eval().load_state_dict(Scaled().state_dict())
    model(X)
    model.double().float().load_state_dict(saved)
    assert torch.equal(model(X), first)
    assert (calls.on_engine, calls.fallbacks) == (2, {"training": 1, "changed": 1})


def test_the_modules_own_hooks_run_around_the_engine(model, calls):
    plain = model(2 * X)
    model.register_forward_pre_hook(lambda _, args: 2 * args[0])
    model.register_forward_hook(lambda _, __, y: -y)
    assert torch.equal(model(X), -plain) and calls.on_engine == 2


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"trtsmith" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_a_plain_module(model, calls, clone):
    other, twin = clone(model), made(Scaled)
    other.scale = twin.scale = 5.0
    assert vars(other).keys() == vars(twin).keys() and torch.equal(other(X), twin(X))
    model(X)
    assert (calls.on_engine, calls.fallbacks) == (1, {})


def test_each_result_is_a_tensor_of_its_own_also_on_threads(model, calls):
    inputs = [noise(2, 8, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda x: model(x)), inputs))
    results[0].zero_()
    assert all(
        error(y, eager(model, x)) < 1e-2 for x, y in zip(inputs[1:], results[1:], strict=True)
    )
    assert calls.on_engine and not calls.fallbacks


def test_a_second_acceleration_takes_over_and_a_failed_one_does_not(model, result, calls):
    with pytest.raises(ZeroDivisionError):
        rehearse(model, lambda: 1 / 0)
    model(X)
    with rehearse(model, lambda: [model(X), model(noise(5, 8))]) as second:
        result.restore()
        model(X)
        assert (calls.on_engine, second.parts[0].calls.on_engine) == (1, 1)
    assert "forward" not in vars(model) and "__getstate__" not in vars(model)


def test_a_branch_on_a_size_that_neither_the_run_nor_the_build_took_is_followed(caplog):
    class Banded(nn.Linear):
        def forward(self, x):
            unseen = not torch.compiler.is_compiling()  # Else the export would find the branch.
            return super().forward(x) * (2 if unseen and 100 < x.shape[1] < 110 else 1)

    model, twin = made(Banded, 8, 8), made(Banded, 8, 8)
    result = rehearse(model, lambda: [model(noise(1, rows, 8)) for rows in (4, 500)])
    for seed in range(2):
        assert torch.equal(model(x := noise(1, 105, 8, seed=seed)), twin(x))
        assert 0 < error(model(x := noise(1, 50, 8, seed=seed)), twin(x)) < 1e-2
    assert (result.parts[0].calls.on_engine, result.parts[0].calls.fallbacks) == (2, {"differs": 2})
    assert caplog.text.count("Its engine differs from the module") == 1


def test_a_change_is_seen_by_whichever_way_the_code_reads_it(monkeypatch):
    settings, imported = types.ModuleType("settings"), types.ModuleType("own_settings")
    monkeypatch.setitem(sys.modules, "own_settings", imported)
    variable, local, flag = (
        contextvars.ContextVar("k", default=1),
        threading.local(),
        threading.Event(),
    )
    table, other, owner, gain = {"k": 1}, {"k": 1}, nn.Identity(), lambda: gain.k
    proxy, look_up, weak = types.MappingProxyType(table), other.get, weakref.ref(owner)
    settings.k = imported.k = local.k = owner.k = gain.k = 1
    draw = random.uniform

    class Reading(nn.Linear):
        def forward(self, x):
            from own_settings import k

            k *= settings.k * variable.get() * local.k * weak().k * gain() * proxy["k"]
            k *= look_up("k") * (1 + flag.is_set()) * (draw(1, 2) if self.training else 1)
            return super().forward(x) * k

    changes = [
        *(functools.partial(setattr, o, "k") for o in (settings, imported, local, owner, gain)),
        *(functools.partial(each.__setitem__, "k") for each in (table, other)),
        variable.set,
        lambda k: flag.set() if k == 2 else flag.clear(),
    ]
    model = made(Reading, 8, 8)
    plain, calls = model(X), rehearse(model, lambda: model(X)).parts[0].calls
    for change in changes:
        change(2)
        assert torch.equal(model(X), 2 * plain)
        change(1), random.random()
        assert 0 < error(model(X), plain) < 1e-2
    assert (calls.on_engine, calls.fallbacks) == (9, {"changed": 9})
