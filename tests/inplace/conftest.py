import pytest


@pytest.fixture(autouse=True)
def inference():
    with pytest.importorskip("torch").no_grad():
        yield


@pytest.fixture
def no_builds(monkeypatch):
    """Call it, and the test fails at any later build."""

    def forbid():
        monkeypatch.setattr(
            "trtsmith.inplace.workshop.build_all", lambda *_: pytest.fail("It built again.")
        )

    return forbid
