"""The assumptions that `torch.export` makes about sizes."""

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks


class Strided(torch.nn.Module):
    def forward(self, x):
        for _ in range(4):
            x = torch.nn.functional.avg_pool1d(x, 3, 2)
        length = x.shape[-1]
        if length % 7 == 6 or 3 * (length // 4) > 50 or int(length * 0.3) == 2:
            return x + 1
        return x


def test_compiled_assumptions_agree_with_sympy_and_do_without_it(monkeypatch):
    from trtsmith.frontends.frameworks.torch import guards

    dynamic = ({2: torch.export.Dim.AUTO},)
    exported = torch.export.export(Strided(), (torch.ones(1, 1, 500),), dynamic_shapes=dynamic)
    size = next(iter(exported.graph.nodes)).meta["val"].shape[2].node
    slow, sizes, verdicts = guards._holds, range(31, 1500, 13), set()
    monkeypatch.delattr(guards, "_holds")
    for guard in size.shape_env.guards:
        found = list(map(guards._as_function(guard.expr, size.expr), sizes))
        assert found == [slow(guard.expr, size.expr, n) for n in sizes]
        verdicts.update(found)
    assert verdicts == {True, False}
