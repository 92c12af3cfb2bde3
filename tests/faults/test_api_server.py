"""The API server goes away, comes back changed, and forgets its history."""

import pytest

from faults.relay import Relay
from support.wait import eventually
from support.workload import Workload

REACHABLE = "podcred_credserver_api_reachable"


@pytest.fixture(scope="module")
def cluster(new_cluster):
    return new_cluster(flags=["--watch-cache=false", "--etcd-compaction-interval=1s"])


@pytest.fixture
def link(cluster, keep):
    return keep(Relay(cluster.url))


@pytest.fixture
def credserver(cluster, link, start_credserver, tmp_path):
    """It reaches the API server only through `link`."""
    kubeconfig = tmp_path / "kubeconfig"
    direct = cluster.kubeconfig.read_text()
    kubeconfig.write_text(direct.replace(cluster.url, f"https://{link.address}"))
    return start_credserver("--kubeconfig", kubeconfig, "--reread-interval=1")


@pytest.mark.parametrize("loss", ["cut", pytest.param("freeze", marks=pytest.mark.long)])
def test_api_server_lost_and_its_history_compacted(
    loss, cluster, namespace, link, pods, sandbox, credserver, new_crowd, verdict, scale
):
    sandbox.fault("lifetime", seconds=10)
    crowd = new_crowd(credserver)
    doomed, *others = crowd.serve(pods(scale(3, 20)))
    path = cluster.path("Pod", "", namespace.name)
    version = cluster.request("GET", path).json["metadata"]["resourceVersion"]

    getattr(link, loss)()
    eventually(lambda: credserver.metric(REACHABLE) == 0)
    crowd.excuse(doomed)
    doomed.workload.pod.delete()
    newcomer = crowd.join(pods(1, "new")[0])
    newcomer.awaits("Unavailable")
    history = f"{path}?resourceVersion={version}&resourceVersionMatch=Exact"
    eventually(lambda: cluster.request("GET", history).status == 410)
    others[0].awaits_new_key()

    link.restore()
    doomed.awaits("PodNotFound")
    newcomer.awaits("Ok")
    verdict(crowd)
    outcomes = [fetch.outcome for fetch in doomed.fetches]
    assert "Ok" not in outcomes[outcomes.index("PodNotFound") :]


@pytest.mark.long
def test_api_server_connections_dying_with_no_reset(link, pods, credserver, new_crowd, verdict):
    crowd = new_crowd(credserver)
    doomed, *_ = crowd.serve(pods(20))
    link.forget()
    crowd.excuse(doomed)
    doomed.workload.pod.delete()
    # kube's own default would take five minutes.
    eventually(lambda: doomed.fetches[-1].outcome == "PodNotFound", timeout=150)
    verdict(crowd)


def test_credserver_starting_while_the_api_server_is_down(
    link, pods, credserver, new_crowd, verdict, scale
):
    crowd = new_crowd(credserver)
    clients = crowd.serve(pods(scale(2, 20)))
    with crowd.forgetting():
        credserver.stop()
    link.cut()
    credserver.start()
    for client in clients:
        client.awaits("Unavailable")
    assert credserver.admin("/healthz").status == 200
    assert not credserver.ready

    link.restore()
    for client in clients:
        client.awaits("Ok")
    credserver.await_ready()
    verdict(crowd)


@pytest.mark.long
def test_api_server_restarted_with_a_new_signing_key(
    cluster, namespace, pods, sandbox, start_credserver, new_crowd, verdict
):
    credserver = start_credserver("--reread-interval=1")
    sandbox.fault("lifetime", seconds=20)
    crowd = new_crowd(credserver)
    renewed, *others = crowd.serve(pods(20))

    cluster.rotate_key("ec")
    sandbox.provider(cluster.issuer, jwks=cluster.jwks())
    pod = namespace.pod("late", renewed.workload.pod.name)
    crowd.join(Workload(renewed.workload.role, pod, pod.token())).awaits("Ok")
    renewed.workload.token = renewed.workload.pod.token()
    for client in [renewed, *others]:
        client.awaits("Ok")
    verdict(crowd)
