"""Small PyTorch pipelines, and what the tests of `accelerate` ask of them."""

import pytest

import trtsmith

torch = pytest.importorskip("torch")
nn = torch.nn

SETTINGS = {"gain": 1.0}


def rehearse(target, run, **options):
    return trtsmith.accelerate(target, run, device="cpu", **options)


def places(result):
    return {part.name: part.runs_on for part in result.parts}


def part(result, name):
    return next(each for each in result.parts if each.name == name)


def error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def made(kind, *arguments):
    """Equal weights let the tests share their engines through the cache."""
    torch.manual_seed(0)
    return kind(*arguments).eval()


def dense():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh())


class Scaled(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.body, self.scale, self.options = dense(), 2.0, {"signs": [1.0]}
        self.register_buffer("shift", torch.ones(8))

    def forward(self, x, negate=False):
        y = self.body(x) * (self.scale * self.options["signs"][0] * SETTINGS["gain"])
        return (-y if negate else y) + self.shift + self.offset


class Around(nn.Module):
    """Two networks, and whatever `middle` does between them."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.second, self.middle = dense(), dense(), middle
        self.register_buffer("memory", torch.zeros(2, 8))

    def forward(self, x):
        return self.second(self.middle(self, x, self.first(x)))


def through_numpy(_, __, y):
    return torch.from_numpy(y.float().cpu().numpy().cumsum(1)).to(y)


def remember(model, _, y):
    model.memory.mul_(0.5).add_(y)
    return model.memory.clone()
