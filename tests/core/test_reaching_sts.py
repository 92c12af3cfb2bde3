"""Regional STS, in the role's partition, through a proxy, with a private CA."""

import pytest

from support.sandbox import Sandbox
from support.servers import Credserver
from support.stand_ins import Proxy

HOSTS = {
    "aws": ("eu-west-1", "sts.eu-west-1.amazonaws.com"),
    "aws-cn": ("cn-north-1", "sts.cn-north-1.amazonaws.com.cn"),
    "aws-us-gov": ("us-gov-west-1", "sts.us-gov-west-1.amazonaws.com"),
}


@pytest.fixture
def sandbox(authority, keep, tmp_path):
    return keep(Sandbox(tmp_path, authority.issue(*(host for _, host in HOSTS.values()))))


@pytest.fixture
def proxy(sandbox, keep):
    return keep(Proxy({f"{host}:443": sandbox.tls_address for _, host in HOSTS.values()}))


@pytest.fixture
def start_credserver(namespace, proxy, keep, tmp_path):
    env = {"HTTPS_PROXY": proxy.url}
    return lambda *flags: keep(Credserver(namespace, None, flags, tmp_path, env=env))


@pytest.mark.parametrize("partition", HOSTS)
def test_the_call_goes_to_the_regions_own_host(
    cluster, namespace, workload, start_credserver, sandbox, proxy, authority, partition
):
    region, host = HOSTS[partition]
    api = workload()
    role = sandbox.role(cluster.issuer, "*", arn=f"arn:{partition}:iam::222222222222:role/api")
    namespace.association("api", role)
    credserver = start_credserver("--sts-region", region, "--extra-ca", authority.ca)

    for token in (api.token, namespace.pod("twin", "api").token()):
        credserver.credential(token)

    assert [call["host"] for call in sandbox.calls()] == [host, host]
    assert proxy.seen == [f"{host}:443"], "one connection, used again"


def test_no_token_goes_to_a_server_with_an_unknown_ca(workload, start_credserver, sandbox):
    api = workload()

    answer = start_credserver().fetch(api.token)

    assert answer.code == "Unavailable"
    assert "certificate" in answer.json["message"]
    assert sandbox.count() == 0
