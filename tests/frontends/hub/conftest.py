import contextlib

import mock_hub
import pytest

from trtsmith.frontends.hub import opening


@pytest.fixture(autouse=True)
def described_here(monkeypatch):
    """Spare each test the start of a process, which has to import the model's library."""
    here = contextlib.nullcontext(lambda function, *given: function(*given))
    monkeypatch.setattr(opening, "_apart", lambda _: here)


@pytest.fixture
def hub(monkeypatch):
    pytest.importorskip("transformers")
    with mock_hub.serving(monkeypatch) as server:
        mock_hub.classifier("hub/acme/mood")
        yield server
