"""`torch.compile(model, backend="trtsmith")`."""

from pathlib import Path

import live
import msgspec
import pytest
from live import Around, Scaled, dense, error, made, nn, noise, torch

pytestmark = pytest.mark.frameworks

X = noise(2, 8)


@pytest.fixture(scope="module", autouse=True)
def entry_point(tmp_path_factory):
    """Install this tree's own entry point, whatever is installed."""
    from torch._dynamo.backends import registry

    project = msgspec.toml.decode((Path(__file__).parents[2] / "pyproject.toml").read_text())
    (group, points), *_ = project["project"]["entry-points"].items()
    (folder := tmp_path_factory.mktemp("site") / "trtsmith-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: trtsmith\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(f"[{group}]\ntrtsmith = {points['trtsmith']}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder.parent)
        registry._discover_entrypoint_backends.__wrapped__()
        yield


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return lambda model, **how: torch.compile(
        model, backend="trtsmith", options={"device": "cpu"}, **how
    )


def is_by_an_engine(found, expected):
    """In FP16, it is near and not equal."""
    return 1e-5 < error(found, expected) < 1e-2


def test_it_runs_on_an_engine_until_the_weights_change(compiled, caplog):
    fast = compiled(model := made(Scaled))
    assert is_by_an_engine(fast(X), model(X)) and is_by_an_engine(fast(-X), model(-X))
    model.body[0].weight.data[0].add_(1)
    assert torch.equal(fast(X), model(X)) and "has changed" in caplog.text


def test_instances_that_share_a_graph_keep_their_own_weights_and_buffers(compiled):
    one, other = made(Scaled), Scaled().eval()
    other.shift.fill_(2)
    for model in (one, other, one):
        assert is_by_an_engine(compiled(model)(X), model(X))
    other.shift = torch.zeros(8)
    assert error(compiled(other)(X), other(X)) < 1e-2


def test_gradients_are_those_of_pytorch(compiled, no_builds):
    no_builds()
    model, twin = made(dense), made(dense)
    with torch.enable_grad():
        compiled(model)(X).square().sum().backward()
        twin(X).square().sum().backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)


def test_the_range_widens_with_new_shapes(compiled, no_builds):
    class Reshaping(nn.Linear):
        def forward(self, x):
            return super().forward(x).view(x.shape[0] * 2, 4)

    fast = compiled(model := made(Reshaping, 8, 8), dynamic=True)
    for rows in (3, 9):
        assert error(fast(x := noise(rows, 8)), model(x)) < 1e-2
    no_builds()
    assert all(is_by_an_engine(fast(x := noise(rows, 8)), model(x)) for rows in (3, 5, 9))


def test_a_graph_that_changes_state_stays_in_pytorch_and_runs_once_a_call(compiled, caplog):
    fast, twin = compiled(made(Around, live.remember)), made(Around, live.remember)
    assert all(torch.equal(fast(X), twin(X)) for _ in range(3))
    assert caplog.text.count("A graph stays in PyTorch. Its calls change") == 1


def test_the_graphs_around_a_break_are_built(compiled):
    fast = compiled(model := made(Around, torch.compiler.disable(live.through_numpy)))
    assert is_by_an_engine(fast(X), model(X))


def test_a_write_through_a_view_after_a_break_reaches_its_tensor(compiled, caplog):
    def blank(x):
        row = (y := x.tanh())[0]
        torch._dynamo.graph_break()
        row.zero_()
        return y

    assert torch.equal(compiled(blank)(X), blank(X)) and "views of one tensor" in caplog.text


def test_an_unknown_option_is_refused():
    torch.compiler.reset()
    with pytest.raises(Exception, match="these options: device"):
        torch.compile(made(dense), backend="trtsmith", options={"fast": True})(X)
