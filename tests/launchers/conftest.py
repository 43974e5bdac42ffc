import contextlib

import pytest

from tests.support import cluster as clusters
from tests.support import runs, warm
from tests.support.witness import Witness


@pytest.fixture(scope="package")
def cluster():
    clusters.require()
    with clusters.Cluster() as started, contextlib.ExitStack() as servers:
        for node in clusters.NODES:
            servers.enter_context(warm.server(under=started.enter(node)))
        yield started


@pytest.fixture(scope="package")
def one_process(small, tmp_path_factory):
    return runs.here(tmp_path_factory.mktemp("one"), *small)


@pytest.fixture
def witness(tmp_path):
    return Witness(tmp_path)
