"""What Windows needs, as far as it shows on any system."""

import ctypes
import os
import shutil
import sys
from pathlib import Path

import pytest

from trtsmith import InputError
from trtsmith.core import commands, files
from trtsmith.core.staging import Staging
from trtsmith.runtime.tensorrt.plugins import load_plugin


def test_commands_are_quoted_for_the_shell(monkeypatch):
    words = ["C:\\My Models\\a.onnx", "C:\\b.onnx", "x=1,3"]
    assert commands.join(words) == "'C:\\My Models\\a.onnx' 'C:\\b.onnx' x=1,3"
    monkeypatch.setattr(sys, "platform", "win32")
    assert commands.join(words) == '"C:\\My Models\\a.onnx" C:\\b.onnx "x=1,3"'


def test_the_staging_folder_has_the_rights_of_any_other():
    Path("other").mkdir()
    with Staging() as staging:
        assert staging.path("out").parent.stat().st_mode == Path("other").stat().st_mode


def test_a_folder_that_cannot_go_yet_goes_at_the_end(monkeypatch):
    later = []
    monkeypatch.setattr(files.atexit, "register", lambda *call: later.append(call))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        with files.scratch_folder() as folder:
            pass
    ((function, argument),) = later
    function(argument)
    assert not os.path.exists(folder)


def test_a_plugin_finds_its_libraries_on_the_path(monkeypatch):
    def refuse(path, mode, winmode=None):
        raise OSError(f"winmode {winmode}")

    monkeypatch.setattr(ctypes, "CDLL", refuse)
    with pytest.raises(InputError, match="winmode 0"):
        load_plugin(type("", (), {"title": "TensorRT"}), Path("p.dll"))
