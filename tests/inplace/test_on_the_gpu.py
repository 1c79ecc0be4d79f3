"""What differs on a GPU: engines on PyTorch's stream, seals on its memory, and choices by time."""

import pytest
from live import error, made, nn, noise, part, places, torch

import trtsmith
from trtsmith.api.torch_backend import compile_graph

pytestmark = [pytest.mark.frameworks, pytest.mark.gpu]


def deep():
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)) for _ in range(16)))


def test_a_write_to_gpu_memory_breaks_its_seal_and_a_call_does_not():
    from trtsmith.inplace.guards import seals
    from trtsmith.inplace.guards.watch import Watch

    model = made(deep).cuda().half()
    watch = Watch(model)
    assert all(map(seals.seal_of, model.parameters()))
    model(noise(4, 64).cuda().half())
    assert watch.holds()
    model[3][0].weight.data[1, 2] += 1
    assert not watch.holds() and Watch(model).state != watch.state


@pytest.mark.alone
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_slow_part_gets_an_engine_and_a_quick_one_does_not(dtype):
    nets = {"deep": made(deep), "quick": made(nn.Linear, 64, 64)}
    x, other = (noise(4, 64, seed=seed).to("cuda", getattr(torch, dtype)) for seed in (0, 1))
    model, quick = (each.to(x) for each in nets.values())
    expected = model(other)
    with trtsmith.accelerate(nets, lambda: quick(model(x))) as result:
        assert places(result) == {"deep": "tensorrt", "quick": "pytorch"}, result
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [model(each) for each in (other, x) * 5]
        stream.synchronize()
        assert all(each.dtype == x.dtype and error(each, expected) < 1e-2 for each in results[::2])
        model[0][0].weight.data.neg_()
        assert torch.equal(model(x), nn.Sequential.forward(model, x))
        calls = part(result, "deep").calls
        assert result.passed and (calls.on_engine, calls.fallbacks) == (10, {"changed": 1})


@pytest.mark.alone
def test_the_backend_builds_an_engine():
    model, x = made(deep).cuda(), noise(4, 64).cuda()
    assert 1e-5 < error(torch.compile(model, backend=compile_graph)(x), model(x)) < 1e-2
