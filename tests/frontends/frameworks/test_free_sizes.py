"""Models whose Python computes with sizes, in ways that an exporter would fix at the example's."""

import models
import pytest

import trtsmith
from trtsmith import BuildError, ToleranceError

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks
PLACES = torch.tensor(models.random(1, 2, 4, 4))


def module(forward):
    return type("Net", (torch.nn.Module,), {"forward": forward})()


def computed_scale(_, x):
    scale = [float(side + 0.1) / 4 for side in x.shape[2:]]
    return x + torch.nn.functional.interpolate(PLACES, scale_factor=scale, mode="bicubic")


def sizes_in_a_tensor(_, x):
    maps = [x, x[:, :, ::2, ::2] + 1]
    sizes = torch.as_tensor([each.shape[2:] for each in maps])
    flat = torch.cat([each.flatten(2) for each in maps], 2)
    assert sizes.prod(1).sum() == flat.shape[2]
    parts = zip(flat.split([h * w for h, w in sizes], 2), sizes, strict=True)
    return torch.cat([part.reshape(2, h, w).mean(1) for part, (h, w) in parts], 1)


@pytest.mark.parametrize("forward", [computed_scale, sizes_in_a_tensor])
def test_they_stay_free(forward):
    trtsmith.export(module(forward), "m.onnx", shapes={"x": "1,2,3:8:20,3:8:20"}, precision="fp32")
    model = trtsmith.load("m.onnx")
    for height in range(3, 21):
        x = models.random(1, 2, height, 23 - height)
        assert models.error(model(x)["output"], forward(None, torch.tensor(x)).numpy()) < 1e-5
    assert "float" not in globals()


def test_a_size_at_which_python_rounds_otherwise_is_checked():
    def shrunk(_, x):  # 49 * (1 / 49) is just below 1.
        scale = 8 / x.shape[2]
        return torch.nn.functional.interpolate(x, None, scale, "linear", None, True)

    with pytest.raises(ToleranceError, match=r"\(1, 1, 49\)"):
        trtsmith.export(module(shrunk), "m.onnx", shapes={"x": "1,1,8:16:60"})


def test_a_call_of_numpy_gets_advice_that_fits():
    net = module(lambda _, x: torch.as_tensor(models.np.sort(x)))
    with pytest.raises(BuildError, match="No graph can call NumPy") as refusal:
        trtsmith.export(net, "m.onnx", shapes={"x": "2,4"})
    assert "torch.where" not in str(refusal.value)
