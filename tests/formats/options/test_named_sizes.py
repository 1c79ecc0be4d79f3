import numpy as np
import pytest

from trtsmith import InputError
from trtsmith.core.shapes import parse_profiles
from trtsmith.formats.options.groups import Sizes
from trtsmith.formats.options.named_sizes import resolve_sizes, spell_size

TEXT = parse_profiles({"ids": "1:4:8,1:64:512", "mask": "1:4:8,1:64:512", "step": ""})


def resolved(sizes, profiles=TEXT):
    return resolve_sizes(Sizes(sizes=sizes).sizes, profiles)


@pytest.mark.parametrize(
    "sizes",
    [
        "ids=2,32/64/96",
        " 2, 32..100+32\r\n",
        "ids=2,32..96+32; mask=2,96/64/32",
        ["mask=2,32", "mask=2,64/96", "2,32"],
        [(2, 32), [2, 64], np.array([2, 96])],
        np.array([[2, 32], [2, 64], [2, 96]]),
        {"ids": (2, range(32, 97, 32))},
        (2, [32, 64, np.int64(96)]),
    ],
)
def test_each_spelling_gives_the_same_shapes_and_can_be_spelled_again(sizes):
    expected = [{"ids": (2, n), "mask": (2, n), "step": ()} for n in (32, 64, 96)]
    assert resolved(sizes) == expected
    parsed = Sizes(sizes=sizes).sizes
    assert resolved(parsed) == resolved(list(map(spell_size, parsed))) == expected
    assert resolved(expected) == expected


def test_the_axes_of_one_input_combine():
    profiles = parse_profiles({"x": "1,3,8:16:32,8:16:32"})
    sides = [shapes["x"][2:] for shapes in resolved("1,3,8/16,8/16", profiles)]
    assert sides == [(8, 8), (8, 16), (16, 8), (16, 16)]


def test_another_input_follows_the_axis_with_its_range_or_has_to_be_named():
    profiles = parse_profiles({"x": "1:2:4,3,8:16:32", "mask": "1:2:4,8:16:32", "y": "1:2:4,1:5:9"})
    assert resolved("x=3,3,20;y=3,7", profiles) == [{"x": (3, 3, 20), "mask": (3, 20), "y": (3, 7)}]
    with pytest.raises(InputError, match="leaves axis 1 of input 'y' open"):
        resolved("x=3,3,20", profiles)


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ("idz=1,2", "no input 'idz'. Use 'ids', 'mask'"),
        ([32, 64, 128], "'ids' has 2 axes, but the size 'ids=32,64,128' has 3"),
        ("9,64", "axis 0 of input 'ids' is 9, but must be 1 to 8"),
        ("1:4:8,64", "'1:4:8' is not an axis of a size"),
        ("1,64..32", "is not an axis"),
        ("1,32..64+0", "is not an axis"),
        ([(1, 2.5)], "is not an axis"),
        ([(1, -1)], "is not an axis"),
        ([(1, [])], "is not an axis"),
        ([""], "each input once"),
        ("ids=1,2;ids=1,3", "each input once"),
        ("1..8,1..64", "More than 256"),
        ("1,1..9999999999", "More than 256"),
        (["1,1..200", "2,1..200"], "More than 256"),
        (7, "--size takes a list of shapes"),
    ],
)
def test_a_bad_size_names_its_fault(sizes, words):
    with pytest.raises(InputError, match=words):
        resolved(sizes)
