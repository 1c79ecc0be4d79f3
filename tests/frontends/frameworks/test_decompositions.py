"""What PyTorch's exporters lack is decomposed, and gives what PyTorch gives."""

import models
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import trtsmith

torch = pytest.importorskip("torch")
nn, F, rnn = torch.nn, torch.nn.functional, torch.nn.utils.rnn
pytestmark = pytest.mark.frameworks


def form(name):
    from trtsmith.frontends.frameworks.torch.decompositions import SUBSTITUTES

    return lambda *args, **kwargs: SUBSTITUTES[f"aten::{name}"](None, *args, **kwargs)


def tensor(*shape, seed=0):
    return torch.from_numpy(models.random(*shape, seed=seed))


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x, y=None):
        return self.function(x, *([] if y is None else [y]), **self.layers)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 7)), min_size=1, max_size=3))
def test_adaptive_pooling(axes):
    (lengths, sizes), rank = zip(*axes, strict=True), len(axes)
    x = tensor(2, 3, *lengths).round()  # With ties.
    average = form(f"adaptive_avg_pool{rank}d")(x, sizes)
    if average is not NotImplemented:
        torch.testing.assert_close(average, getattr(F, f"adaptive_avg_pool{rank}d")(x, sizes))
    largest = getattr(F, f"adaptive_max_pool{rank}d")(x, sizes, return_indices=True)
    torch.testing.assert_close(form(f"adaptive_max_pool{rank}d")(x, sizes), largest)
    torch.testing.assert_close(form(f"adaptive_max_pool{rank}d")(x, sizes, False), largest[0])


@given(st.integers(1, 6), st.integers(-2, 1), st.booleans())
def test_order_statistics(length, axis, flag):
    x = tensor(length, length + 1)
    bounds = x.round().sort().values
    for name, arguments, settings in [
        ("median", [x], {}),
        ("median", [x, axis, flag], {}),
        ("kthvalue", [x, length, axis, flag], {}),
        ("searchsorted", [bounds, x.round()], dict(right=flag)),
        ("searchsorted", [bounds[0], x.round()], dict(out_int32=flag)),
    ]:
        expected = getattr(torch, name)(*arguments, **settings)
        torch.testing.assert_close(form(name)(*arguments, **settings), expected)


@given(
    st.lists(st.tuples(*[st.integers(1, 3)] * 3, st.integers(0, 3)), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
)
def test_a_batch_folded_into_groups(axes, transposed, more):
    kernel, stride, dilation, padding = zip(*axes, strict=True)
    name = f"conv{'_transpose' * transposed}{len(axes)}d"
    settings = dict(stride=stride, dilation=dilation, padding=padding)
    if more and transposed:
        settings["output_padding"] = [step - 1 for step in stride]
    elif more:
        settings |= dict(stride=1, padding="same")
    x, weight = tensor(2, 6, *[8] * len(axes)), tensor(6, 2, *kernel, seed=1)
    expected = getattr(F, name)(x, weight, tensor(6), groups=3, **settings)
    found = form(name)(x, weight, tensor(6), groups=torch.tensor(3), **settings)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@given(st.integers(1, 16), st.sampled_from([(), (3,), (2, 1)]), st.integers(0, 99))
def test_inverses_and_solutions(size, batch, seed):
    matrix = tensor(*batch, size, size, seed=seed).double() * (1 - torch.eye(size) * (size > 1))
    assume(torch.linalg.cond(matrix).max() < 1e6)  # Its diagonal is zero, so it needs pivots.
    torch.testing.assert_close(form("linalg_inv")(matrix), torch.linalg.inv(matrix))
    for shape, left in [((size,), True), ((*batch, size), True), ((3, 2, size), False)]:
        right = tensor(*shape).double()
        expected = torch.linalg.solve(matrix, right, left=left)
        torch.testing.assert_close(form("linalg_solve")(matrix, right, left=left), expected)


def pooled(x):
    largest, places = F.adaptive_max_pool2d(x, (2, None), return_indices=True)
    halved = F.interpolate(x, scale_factor=0.5, mode="area")
    ranks = x.median(-1).values, torch.searchsorted(torch.tensor([-9.0, 9.0], device=x.device), x)
    return (
        F.adaptive_avg_pool2d(x, (3, 5)),
        F.adaptive_max_pool2d(x, (3, 1)),
        largest,
        places,
        halved,
        ranks,
    )


def modulated(x, style, conv):
    count = x.shape[0]
    kernels = (conv.weight[None] * style[:, None, :, None, None]).flatten(0, 1)
    y = F.conv2d(x.reshape(1, count * 4, 6, 6), kernels, padding=1, groups=count)
    return F.conv_transpose2d(y, kernels, stride=2, groups=count).reshape(count, 4, 14, 15)


def inverted(x):
    steady = x + 5 * torch.eye(3).flip(0)
    return torch.linalg.inv(steady), steady[0].inverse(), torch.linalg.solve(steady, x)


def packed(x, lengths, lstm, gru, plain):
    rows = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    rows, (_, cell) = lstm(rows)
    rows, last = gru(rows)
    padded, _ = rnn.pad_packed_sequence(plain(rows)[0], True, -1.0, total_length=x.shape[1])
    return padded, cell.transpose(0, 1), last[0]


def case(name):
    torch.manual_seed(0)
    if name == "pooled":
        return Net(pooled), dict(shapes={"x": "1:2:2,2,5:12:20,4:9:20"})
    if name == "modulated":
        shapes = {"x": "1:2:4,4,6,6", "y": "1:2:4,4"}
        return Net(modulated, conv=nn.Conv2d(4, 4, (2, 1))), dict(shapes=shapes)
    if name == "inverted":
        return Net(inverted), dict(shapes={"x": "1:2:4,3,3"})
    layers = dict(
        lstm=nn.LSTM(4, 3, 2, bidirectional=True), gru=nn.GRU(6, 5), plain=nn.RNN(5, 2, bias=False)
    )
    data = {"x": models.random(8, 6, 4), "y": np.array([4, 6, 2, 1, 3, 5, 2, 2])}
    return Net(packed, **layers), dict(data=data, batch="1:3:4")


CASES = ["pooled", "modulated", "inverted", "packed"]


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
def test_a_model_builds_through_torch_export(name, on_gpu):
    module, options = case(name)
    options |= dict(exact_budget=0, targets=["sm86"] * (not on_gpu))
    result = trtsmith.build(module, "m.engine", **options)
    assert result.verification.engine_executed == on_gpu and "torch.export" in result.exporter
    assert "decomposition" in [repair.name for repair in result.repairs]
    assert name != "inverted" or (
        result.verification.error < 5e-3 and result.mix.narrow_share < 0.2
    )


@pytest.mark.parametrize("name", CASES)
def test_torchscripts_exporter_gets_them_too(name):
    module, options = case(name)
    assert trtsmith.export(module, "m.onnx", opset=17, **options).verification.error < 1e-5


def test_an_exported_program_is_traced_again():
    module, options = case("inverted")
    batch = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(module, (tensor(2, 3, 3),), dynamic_shapes=batch)
    assert trtsmith.export(program, "m.onnx", **options).verification.error < 1e-5


def test_a_branch_of_torch_cond_still_exports():
    module = Net(lambda x: torch.cond(x[:, 0].sum() > 0, torch.sin, torch.cos, (x,)))
    assert "torch.export" in trtsmith.export(module, "m.onnx", shapes={"x": "2,3"}).exporter


def test_what_cannot_be_exported_is_refused_with_nothing_on_standard_output(capfd):
    with pytest.raises(trtsmith.BuildError, match=r"(?s)17 rows.*limit is 16.*--operator"):
        trtsmith.export(Net(torch.linalg.inv), "m.onnx", shapes={"x": "17,17"})

    def talkative(x):
        if torch.compiler.is_exporting():
            print("exporting")
        return torch.linalg.matrix_exp(x)

    with pytest.raises(trtsmith.BuildError, match=r"--operator aten::linalg_matrix_exp="):
        trtsmith.export(Net(talkative), "m.onnx", shapes={"x": "3,3"})
    assert not capfd.readouterr().out


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_torchvisions_operators(on_gpu):
    ops = pytest.importorskip("torchvision.ops")

    def vision(x, offsets, plain, masked):
        shifts = offsets(x)
        x = masked(plain(x, shifts[:, :18]), shifts[:, :36], shifts[:, 36:].sigmoid())
        rois = torch.tensor([[0, 1, 2, 9, 12], [0, 4.5, 0, 14, 7]], device=x.device)
        return x, ops.roi_align(x, rois, (2, 3), 0.5, 2, aligned=True)

    torch.manual_seed(0)
    layers = dict(
        offsets=nn.Conv2d(4, 54, 3, padding=1),
        plain=ops.DeformConv2d(4, 4, 3, padding=1, bias=False),
        masked=ops.DeformConv2d(4, 6, 3, padding=2, dilation=2, groups=2),
    )
    module, shapes = Net(vision, **layers), {"x": "1:2:3,4,8,8"}
    options = dict(shapes=shapes, exact_budget=0, targets=["sm86"] * (not on_gpu))
    assert trtsmith.build(module, "m.engine", **options).verification.engine_executed == on_gpu
    with pytest.raises(trtsmith.InputError, match="DeformConv needs opset 19"):
        trtsmith.export(module, "m.onnx", shapes=shapes, opset=17)
