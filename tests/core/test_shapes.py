import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtsmith import InputError
from trtsmith.core.shapes import (
    Range,
    admits,
    choose_profile,
    parse_assignments,
    parse_axes,
    parse_trtexec,
    resolve_profiles,
    spell,
)
from trtsmith.core.tensors import TensorSpec
from trtsmith.core.units import parse_bytes
from trtsmith.formats.options.groups import Ranges
from trtsmith.tasks.data.points import check_points

ranges = st.lists(st.integers(1, 2000), min_size=3, max_size=3).map(lambda s: Range(*sorted(s)))
IMAGE = [TensorSpec("x", "float32", ("N", 3, None, None))]
TEXT = [TensorSpec(name, "int64", ("N", "T")) for name in ("ids", "mask")]


def resolved(inputs, shapes, batch):
    given = Ranges(shapes=shapes, batch=batch)
    return resolve_profiles(inputs, given.shapes, given.batch)


@given(st.lists(ranges, max_size=5))
def test_spelled_axes_read_back(axes):
    assert parse_axes(spell(axes)) == tuple(axes)


@given(st.text("0123456789:,x-=. '²KMG", max_size=14))
def test_parsers_raise_only_input_errors(text):
    for parse in (
        parse_axes,
        parse_bytes,
        lambda t: parse_assignments([t]),
        lambda t: parse_trtexec(t, t, t),
    ):
        try:
            assert parse(text) is not None
        except InputError as error:
            assert str(error).endswith(".")


def test_trtexec_spelling_allows_colons_in_names():
    shapes = parse_trtexec("'input:0':1x3,b:2", "input:0:2x3,b:2", "input:0:4x3,b:2")
    assert {name: spell(parse_axes(axes)) for name, axes in shapes.items()} == {
        "input:0": "1:2:4,3",
        "b": "2",
    }


def test_a_named_axis_takes_its_range_from_another_input():
    (profile,) = resolved(TEXT, {"ids": "1:2:4,8:16:32"}, None)
    assert profile["mask"] == profile["ids"] == (Range(1, 2, 4), Range(8, 16, 32))


@pytest.mark.parametrize(
    ("shapes", "batch", "words"),
    [
        (None, "1:2:4", r"Axis 2 of input 'x' is dynamic.*--shape x=MIN:OPT:MAX,3,"),
        ({"x": "1,4,8,8"}, None, "Axis 1 of input 'x' is fixed at 3"),
        ({"x": "1,3,8"}, None, "has 4 axes"),
        ({"y": "1"}, None, "no input 'y'. Use 'x'"),
        ({"x": "4:2:1,3,8,8"}, None, "MIN <= OPT <= MAX"),
        ({"x": "2,3,8,8"}, "1:2:4", "contradicts"),
    ],
)
def test_bad_ranges_name_their_fault(shapes, batch, words):
    with pytest.raises(InputError, match=words):
        resolved(IMAGE, shapes, batch)


def test_an_exact_profile_is_chosen_for_its_shape_alone():
    profiles = resolved(IMAGE, [{"x": "1:4:8,3,8,8"}, {"x": "4,3,8,8"}], None)
    assert [choose_profile(profiles, {"x": (n, 3, 8, 8)}) for n in (3, 4, 5)] == [0, 1, 0]
    with pytest.raises(InputError, match="axis 0 of input 'x' is 9, but must be 1 to 8"):
        choose_profile(profiles, {"x": (9, 3, 8, 8)})


@given(ranges, ranges, ranges)
def test_checked_shapes_lie_in_range_and_hold_its_corners(batch, height, width):
    (profile,) = resolved(IMAGE, {"x": [batch, 3, height, width]}, None)
    shapes = [shapes for point in check_points(IMAGE, [profile]) for shapes in point.choices]
    assert all(admits(profile, each) for each in shapes)
    for corner in zip(batch, (3, 3, 3), height, width, strict=True):
        assert {"x": corner} in shapes


def test_the_shape_between_is_not_square_and_keeps_shared_axes_equal():
    profiles = resolved(IMAGE, {"x": "1:8:32,3,32:64:128,32:64:128"}, None)
    assert check_points(IMAGE, profiles)[-1].choices[0] == {"x": (5, 3, 49, 97)}
    between = check_points(TEXT, resolved(TEXT, {"ids": "1:2:8,4:16:32"}, None))[-1]
    assert all(shapes["ids"] == shapes["mask"] for shapes in between.choices)


@pytest.mark.parametrize(("shape", "is_enough"), [(("N", 3), True), (("N", "T"), False)])
def test_a_batch_is_advised_only_where_it_is_enough(shape, is_enough):
    with pytest.raises(InputError, match="has no range") as raised:
        resolve_profiles([TensorSpec("x", "float32", shape)])
    assert ("--batch" in str(raised.value)) == is_enough
