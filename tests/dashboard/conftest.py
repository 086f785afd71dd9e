import pytest


@pytest.fixture
def gate(tmp_path):
    """A file for tasks to wait for. It is there after the test, so that none waits for ever."""
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()
