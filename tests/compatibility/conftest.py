import pytest

from tests.support import runs

pytest.register_assert_rewrite("tests.compatibility.stored")


@pytest.fixture
def work(release, tmp_path, monkeypatch):
    """The working folder of someone who has used the release. The test runs in it."""
    from tests.compatibility import stored  # Its assertions explain themselves only if it is imported late.

    stored.unpack(release, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(runs.ROOT))  # A reward's process must run this checkout too.
    return tmp_path
