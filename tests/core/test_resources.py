"""A container's limits count, and not the host's."""

import os
from pathlib import Path
from types import SimpleNamespace

import models
import pytest

import trtsmith
from trtsmith.compile import exact_profiles
from trtsmith.core import resources
from trtsmith.core.side_by_side import room_for, side_by_side

GIB = 1 << 30


@pytest.fixture
def host(monkeypatch):
    """A host with 64 cores and 256 GiB free, on which a test lays out the cgroups."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=256 * GIB))
    monkeypatch.setattr(resources, "_MEMBERSHIPS", Path("memberships"))
    monkeypatch.setattr(resources, "_GROUPS", Path("groups"))

    def lay_out(memberships, files):
        Path("memberships").write_text(memberships)
        for name, content in files.items():
            Path("groups", name).parent.mkdir(parents=True, exist_ok=True)
            Path("groups", name).write_text(f"{content}\n")

    return lay_out


V1 = "4:memory:/docker/a:b\n2:cpu,cpuacct:/docker/a:b\n1:cpuset:/\n0::/\n"


@pytest.mark.parametrize(
    ("memberships", "files", "cores", "gib"),
    [
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max", "memory.current": GIB}, 64, 256),
        ("0::/\n", {"cpu.max": "250000 100000", "memory.max": 8 * GIB, "memory.current": 7 * GIB, "memory.stat": f"anon 5\ninactive_file {4 * GIB}"}, 3, 5),
        ("0::/pod/box\n", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "400000 100000", "pod/memory.max": 2 * GIB, "pod/memory.current": 3 * GIB}, 1, 0),
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.usage_in_bytes": 3 * GIB, "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}"}, 4, 6),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.usage_in_bytes": GIB}, 64, 256),
    ],
)  # fmt: skip
def test_the_tightest_limit_counts(host, memberships, files, cores, gib):
    host(memberships, files)
    assert (resources.usable_cores(), resources.free_memory()) == (cores, gib * GIB)


def test_a_machine_without_cgroups_gives_all_that_it_has(host):
    assert (resources.usable_cores(), resources.free_memory()) == (64, 256 * GIB)


def test_processes_fit_in_the_container(host):
    host("0::/\n", {"memory.max": 7 * GIB, "memory.current": 0})
    assert room_for(0) == 2


def test_a_limit_reaches_helper_threads_and_ends_with_its_block(host):
    with resources.limited_to(3):
        assert side_by_side(room_for, [0, 0], 2) == [3, 3]
    assert room_for(0) == 16


@pytest.mark.parametrize(("jobs", "at_once"), [(1, 1), (2, 2)])
def test_jobs_limits_the_builders(host, monkeypatch, jobs, at_once):
    widths = []

    def counting(work, items, width):
        widths.append(width)
        return side_by_side(work, items, width)

    monkeypatch.setattr(exact_profiles, "side_by_side", counting)
    result = trtsmith.build(models.mlp(), "m.engine", batch="1:2:2", targets="sm86", jobs=jobs)
    assert widths == [at_once] and len(result.exact_profiles) == 2
