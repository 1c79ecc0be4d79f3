"""Copies that several threads share."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtsmith.runtime import host_copies


def sent_parts(size):
    """Check that each part is whole at the time when it is sent, and that no other byte changes."""
    source = np.random.default_rng(size).integers(1, 256, size, np.uint8)
    target, parts = np.zeros(size + 2, np.uint8), []

    def send(start, length):
        assert start == sum(map(len, parts)) and length > 0
        parts.append(target[1 + start :][:length].copy())

    host_copies.copy(target.ctypes.data + 1, source.ctypes.data, size, send)
    assert b"".join(parts) == source.tobytes() and not target[[0, -1]].any()
    return len(parts)


@pytest.fixture
def small_shares(monkeypatch):
    sizes = {"MOST_THREADS": 5, "LEAST_SHARE": 1000, "MOST_SHARE": 20_000, "LEAST_PART": 30_000}
    for name, value in sizes.items():
        monkeypatch.setattr(host_copies, name, value)


@given(st.integers(0, 9 * host_copies.LEAST_SHARE))
def test_every_byte_is_copied_and_no_other(size):
    assert min(size, 1) <= sent_parts(size) <= 1 + size // host_copies.LEAST_PART


def test_callers_share_the_helpers_and_send_only_what_has_arrived(small_shares):
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(sent_parts, range(1, 400_000, 997)))


def test_parts_are_sent_before_the_whole_has_arrived(small_shares, monkeypatch):
    monkeypatch.setattr(host_copies, "MOST_THREADS", 1)  # Helpers might finish before the caller.
    assert sent_parts(400_000) == 10


def test_nothing_is_written_after_a_failure_to_send(small_shares):
    source, target = np.ones(1 << 26, np.uint8), np.zeros(1 << 26, np.uint8)

    def send(start, length):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        host_copies.copy(target.ctypes.data, source.ctypes.data, source.size, send)
    target[:] = 0
    assert sent_parts(1 << 20) and not target.any()
