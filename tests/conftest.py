"""The fixtures. Each is a thin wrapper round a class in support/."""

import secrets
import signal
from contextlib import ExitStack

import pytest

from support import process
from support.cluster import Cluster
from support.namespace import Namespace
from support.sandbox import Sandbox
from support.servers import Credserver, Webhook
from support.stand_ins import Minio, Moto
from support.tls import Authority
from support.workload import deploy


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked `long`")


def pytest_sessionstart():
    # So that a run that is told to end still stops its clusters and servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for child in process.running:
            if child.stderr:
                report.sections.append((str(child.stderr_path), child.stderr[-3000:]))
    return report


@pytest.fixture
def keep():
    """`keep(thing)` returns it, and leaves its `with` block when the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Shared by every test, so never stop it. It has podcred's CRDs and no controllers."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as shared:
        yield shared


@pytest.fixture(scope="module")
def new_cluster(tmp_path_factory):
    """Starts a cluster that this module may stop or change. Takes `Cluster`'s keywords."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            Cluster(tmp_path_factory.mktemp("cluster"), **options)
        )


@pytest.fixture
def new_namespace(cluster, keep):
    """Makes a namespace that this test's webhook is called for. Takes `Namespace`'s keywords."""
    scope = secrets.token_hex(4)
    return lambda **options: keep(Namespace(cluster, scope=scope, **options))


@pytest.fixture
def namespace(new_namespace):
    return new_namespace()


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "tls")


@pytest.fixture
def sandbox(tmp_path, keep):
    """This test's own STS, so its counts and faults are the test's alone."""
    return keep(Sandbox(tmp_path))


@pytest.fixture
def workload(namespace, sandbox):
    """`workload(name, **association_spec)` gives `.role`, `.pod` and `.token`."""
    return lambda *name, **spec: deploy(namespace, sandbox, *name, **spec)


@pytest.fixture
def start_credserver(namespace, sandbox, tmp_path, keep):
    """`start_credserver(*flags, env=..., ready=...)`, for `namespace.node`."""
    return lambda *args, **options: keep(
        Credserver(namespace, sandbox.url, args, tmp_path, **options)
    )


@pytest.fixture
def credserver(start_credserver):
    return start_credserver()


@pytest.fixture
def start_webhook(namespace, tmp_path, keep):
    """`start_webhook(*flags, env=..., reconcile=..., register=...)`."""
    return lambda *args, **options: keep(Webhook(namespace, args, tmp_path, **options))


@pytest.fixture
def webhook(start_webhook):
    return start_webhook()


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with Moto(tmp_path_factory.mktemp("moto")) as shared:
        yield shared


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """S3 alone. For its STS, start a `Minio` with a discovery URL."""
    with Minio(tmp_path_factory.mktemp("minio")) as shared:
        yield shared
