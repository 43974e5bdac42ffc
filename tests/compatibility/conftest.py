import pytest

from tests.compatibility import stored


@pytest.fixture
def work(release, tmp_path, monkeypatch):
    """The working folder of someone who has used the release. The test runs in it."""
    stored.unpack(release, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(stored.runs.ROOT))  # A reward's process must run this checkout too.
    return tmp_path
