from types import SimpleNamespace

import mock_hub
import pytest

from trtsmith.frontends.hub import opening


@pytest.fixture(autouse=True)
def described_here(monkeypatch):
    """Spare each test the start of a process, which has to import the model's library."""
    here = SimpleNamespace(call=lambda _, function, *given: function(*given), close=lambda: None)
    monkeypatch.setattr(opening, "start", lambda *_: here)
    monkeypatch.setattr(opening, "leave_for", lambda *_: None)


@pytest.fixture
def hub(monkeypatch):
    pytest.importorskip("transformers")
    with mock_hub.serving(monkeypatch) as server:
        mock_hub.classifier("hub/acme/mood")
        yield server
