"""Copies that several threads share."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trtsmith.runtime import host_copies


def copied(size):
    source = np.random.default_rng(size).integers(1, 256, size, np.uint8)
    target = np.zeros(size + 2, np.uint8)
    host_copies.copy(target.ctypes.data + 1, source.ctypes.data, size)
    return np.array_equal(target[1:-1], source) and not target[[0, -1]].any()


@given(st.integers(0, 9 * host_copies.LEAST_SHARE))
def test_every_byte_is_copied_and_no_other(size):
    assert copied(size)


def test_callers_share_the_helpers(monkeypatch):
    monkeypatch.setattr(host_copies, "MOST_THREADS", 5)
    monkeypatch.setattr(host_copies, "LEAST_SHARE", 1000)
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(copied, range(1, 400_000, 997)))
