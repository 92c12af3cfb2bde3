import pytest

from support.node import Node, Tenant


@pytest.fixture(scope="package")
def node(tmp_path_factory):
    """Each test calls `node.install(...)` with the values that it needs."""
    with Node(tmp_path_factory.mktemp("node")) as shared:
        yield shared


@pytest.fixture
def new_tenant(node, keep):
    """`new_tenant(labels)` makes a namespace that is deleted when the test ends."""
    return lambda labels=None: keep(Tenant(node, labels))


@pytest.fixture
def tenant(new_tenant):
    return new_tenant()
