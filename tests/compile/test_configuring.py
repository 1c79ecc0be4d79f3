"""The builder's options. TensorRT proper's are set on a real config, which RTX provides."""

import threading
from pathlib import Path

import models
import pytest
import tensorrt_rtx as api

import trtsmith
from trtsmith import InputError, UnavailableError
from trtsmith.compile.configuring import Extras, configure, require_support
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.formats.planfile import PlanFile
from trtsmith.runtime.cuda import Gpu, only_gpu
from trtsmith.runtime.tensorrt.flavour import TensorRT
from trtsmith.runtime.tensorrt.messages import cleaned

FLAG, QUICK = api.BuilderFlag, {"batch": 2, "targets": "sm86"}


@pytest.fixture(scope="module")
def proper():
    trt = TensorRT("tensorrt", api)
    return trt, api.Builder(trt.logger)


def test_each_option_reaches_the_config(proper):
    plain = configure(*proper, BuilderSettings())
    assert not any(map(plain.get_flag, (FLAG.TF32, FLAG.SPARSE_WEIGHTS, FLAG.VERSION_COMPATIBLE)))
    options = dict(tf32=True, sparsity=True, version_compatible=True, aux_streams=3)
    config = configure(*proper, BuilderSettings(**options))
    assert all(map(config.get_flag, (FLAG.TF32, FLAG.SPARSE_WEIGHTS, FLAG.VERSION_COMPATIBLE)))
    assert config.max_aux_streams == 3


def test_a_jetson_keeps_half_of_its_memory(proper, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("", (), {"available": 6 << 30}))
    config = configure(*proper, BuilderSettings(), Gpu(0, "Orin", "sm87", integrated=True))
    assert config.get_memory_pool_limit(api.MemoryPoolType.WORKSPACE) == 3 << 30


def test_a_dla_that_is_not_there_is_named(proper):
    with pytest.raises(UnavailableError, match="0 DLA cores"):
        require_support(*proper, BuilderSettings(dla=0), Extras())


@pytest.mark.parametrize(
    "words",
    ["--no-tf32", "--hardware-compatible", "--version-compatible", "--dla 0", "--timing-cache t"],
)
def test_what_rtx_cannot_honour_exits_3(cli, words):
    done = cli("build", models.mlp(), "-o", "m.engine", "--batch", "2", *words.split(), status=3)
    assert f"cannot honour {words.split()[0]}" in done.stderr


def test_the_options_are_recorded_and_the_hook_gets_the_real_config():
    seen = Path("seen").absolute()

    def hook(config):
        seen.write_text(f"{config.get_flag(FLAG.SPARSE_WEIGHTS)} {config.max_aux_streams}")

    options = {"sparsity": True, "aux_streams": 0, "tf32": True}
    result = trtsmith.build(models.mlp(), "m.engine", configure=hook, **options, **QUICK)
    assert seen.read_text() == "True 0"
    assert "`configure`" in str(result.notes)
    assert "--tf32 --sparsity --aux-streams 0" in PlanFile.read(result.path).rebuild_command
    assert BuildSpec(tf32=False).words() == ["--no-tf32"]


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        (lambda config: 1 / 0, "raised ZeroDivisionError"),
        (threading.Lock().acquire, "cannot be sent"),
    ],
)
def test_a_hook_that_fails_is_named(hook, words):
    with pytest.raises(InputError, match=words):
        trtsmith.build(models.mlp(), "m.engine", configure=hook, **QUICK)


def test_a_child_sees_only_the_chosen_gpu(monkeypatch, cli):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    assert only_gpu(Gpu(1, "card", "sm86")) == {"CUDA_VISIBLE_DEVICES": "7"}
    assert only_gpu(Gpu(0, "card", "sm86")) == {}
    cli("build", models.mlp(), "-o", "m.engine", "--batch", "2", "--device", "1", status=3)


def test_the_fatal_error_outlives_skipped_tactics():
    trt = TensorRT("tensorrt", api)
    for message in [*(f"Skipping tactic 0x{n} due to exception" for n in range(6)), "No kernel"]:
        trt.logger.log(api.ILogger.ERROR, message)
    assert trt.take_errors() == "No kernel"
    assert cleaned("Some words. " * 100 + "The cause").endswith("The cause.")


def test_a_temporary_folder_may_have_any_letters(cli):
    Path("用户").mkdir()
    cli(
        "build", models.mlp(), "-o", "m.engine", "--batch", "2", TMPDIR=str(Path("用户").absolute())
    )
    assert PlanFile.read(Path("m.engine")).manifest.verification["passed"]
