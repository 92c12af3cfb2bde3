"""These commands look at a whole cluster, so they get one of their own."""

from contextlib import ExitStack

import pytest

from doctor.install import Install
from support.cluster import Cluster
from support.namespace import Namespace


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as own:
        yield own


@pytest.fixture(scope="package")
def install(cluster, tmp_path_factory):
    with ExitStack() as stack:
        yield Install(cluster, tmp_path_factory.mktemp("install"), stack)


@pytest.fixture
def sandbox(install):
    return install.sandbox


@pytest.fixture
def namespace(install):
    """Its pods run on the install's one node, and it leaves nothing for another test to find."""
    with Namespace(install.cluster) as namespace:
        install.cluster.delete("Node", namespace.node)
        namespace.node = install.node
        yield namespace
    install.cluster.request("DELETE", f"/api/v1/namespaces/{namespace.name}/serviceaccounts")
