"""Requests that no SDK sends, and a pod that asks too much."""

import select
import socket

from support import net
from support.wait import eventually

NOISY = "127.0.0.2"
CONNECTIONS_PER_CALLER = 256


def connect(server, source="127.0.0.1"):
    host, _, port = server.address.partition(":")
    return socket.create_connection((host, int(port)), timeout=30, source_address=(source, 0))


def status_line(server, request):
    with connect(server) as connection:
        connection.sendall(request.encode())
        return connection.makefile().readline().strip()


def closed(connections):
    """Those on which the server has answered or hung up."""
    poller = select.poll()
    for connection in connections:
        poller.register(connection, select.POLLIN)
    return len(poller.poll(0))


def test_odd_requests_are_refused_and_harm_nobody(workload, credserver):
    api = workload()
    head = f"HTTP/1.1\r\nHost: podcred\r\nAuthorization: {api.token}\r\n"
    requests = {
        f"GET /v1/credentials {head}Padding: {'x' * 30_000}\r\n\r\n": "431",
        # The body never comes, so an answer shows that it was not awaited.
        f"GET /v1/credentials {head}Content-Length: 1000000000\r\n\r\n": "413",
        f"POST /v1/credentials {head}\r\n": "405",
        f"GET /metrics {head}\r\n": "404",
        "\x16\x03\x01 hello\r\n\r\n": "400",
    }

    statuses = [status_line(credserver, request).split()[1] for request in requests]

    assert statuses == list(requests.values())
    assert credserver.fetch(api.token).code == "Ok"


def test_a_pod_that_hoards_connections_does_not_starve_its_neighbour(workload, credserver, keep):
    api = workload()
    hoard = [keep(connect(credserver, NOISY)) for _ in range(CONNECTIONS_PER_CALLER + 50)]
    for connection in hoard[50:CONNECTIONS_PER_CALLER]:
        connection.sendall(b"GET /v1/credentials HTTP/1.1\r\nAuthori")

    assert credserver.fetch(api.token).code == "Ok"
    assert eventually(lambda: closed(hoard), lambda count: count >= 50) < len(hoard)
    # The rest go when their time to send a header is up.
    eventually(lambda: closed(hoard), len(hoard).__eq__, interval=0.5)


def test_a_flood_of_misses_spares_the_api_server_and_the_neighbour(
    cluster, namespace, new_namespace, workload, credserver
):
    api = workload()
    gone = new_namespace().pod("gone", nodeName=namespace.node)
    tokens = [gone.token() for _ in range(20)]
    gone.delete()
    eventually(lambda: credserver.fetch(tokens[0]).status != 200)
    reads = cluster.requests_seen(resource="pods", verb="GET")

    codes = {credserver.fetch(token, source=NOISY).code for token in tokens * 15}

    assert codes <= {"PodNotFound", "Throttled"}
    assert cluster.requests_seen(resource="pods", verb="GET") - reads < 30
    assert credserver.fetch(api.token).code == "Ok"


def test_hits_are_never_throttled(workload, credserver, sandbox):
    api = workload()

    assert {credserver.fetch(api.token).status for _ in range(500)} == {200}
    assert sandbox.count() == 1


def test_the_webhook_refuses_a_body_past_its_limit_unread(start_webhook):
    webhook = start_webhook(register=False)
    headers = {"Content-Length": str(1 << 30), "Content-Type": "application/json"}

    assert net.request("POST", webhook.url, headers=headers, ca=webhook.authority.ca).status == 413
