"""`via: broker`, from the webhook through the credserver or a sidecar."""

from pathlib import Path

import pytest
from botocore.exceptions import ClientError

from broker.fleet import ROLE, rule
from support import jwt, net
from support.process import Server
from support.sandbox import aws_client
from support.wait import eventually


@pytest.fixture
def start_node(blue, start_credserver, authority, tmp_path):
    """`start_node(brokers, *flags)` starts blue's credserver."""

    def start(brokers, *flags):
        token_file = tmp_path / "node-token"
        token_file.write_text(blue.node_token)
        urls = [f"--broker-url={broker.url}" for broker in brokers]
        return start_credserver(
            *urls, "--node-token-file", token_file, "--extra-ca", authority.ca, *flags
        )

    return start


def new_pod_token(blue, name):
    return blue.namespace.pod(name, "api").token("podcred")


@pytest.mark.parametrize(
    ("spec", "flags"),
    [({"via": "broker"}, []), ({}, ["--default-via=broker"])],
    ids=["one association", "the whole install"],
)
def test_an_admitted_pod_gets_its_role_only_through_the_broker(
    blue, broker, start_node, start_webhook, sandbox, tmp_path, spec, flags
):
    blue.namespace.association("api", ROLE, **spec)
    credserver = start_node([broker], *flags)
    start_webhook(*flags)
    variables = blue.namespace.pod("api-1", "api").environment(tmp_path)
    token = Path(variables["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"]).read_text()
    assert jwt.claims(token)["aud"] == ["podcred"]

    credential = credserver.credential(token)
    assert "assumed-role/payments-api/prod-blue." in sandbox.identity(credential)["Arn"]
    assert credserver.credential(token) == credential and sandbox.count() == 1
    [issued] = broker.audit(event="issued")
    served = credserver.audit(event="served", via="broker")[0]
    assert served["accessKeyId"] == issued["accessKeyId"]
    assert served["sessionName"] == issued["sessionName"]

    # Even a role that trusts the cluster's own issuer takes only a token made for STS.
    sandbox.provider(blue.cluster.issuer, jwks=blue.cluster.jwks())
    direct = sandbox.role(blue.cluster.issuer, "*")
    assume = aws_client("sts", sandbox.url, credential).assume_role_with_web_identity
    assume(RoleArn=direct, RoleSessionName="direct", WebIdentityToken=blue.pod.token())
    with pytest.raises(ClientError, match="InvalidIdentityToken"):
        assume(RoleArn=direct, RoleSessionName="round", WebIdentityToken=token)


def test_brokers_fail_over_in_order_and_the_cache_outlasts_them(blue, start_broker, start_node):
    blue.namespace.association("api", ROLE, via="broker")
    first, second = start_broker(), start_broker()
    credserver = start_node([first, second])
    credential = credserver.credential(blue.pod_token)
    assert (len(first.audit(event="issued")), len(second.audit(event="issued"))) == (1, 0)

    first.kill()
    credserver.credential(new_pod_token(blue, "api-1"))
    assert second.audit(event="issued", pod="api-1")

    second.kill()
    assert credserver.credential(blue.pod_token) == credential
    assert credserver.fetch(new_pod_token(blue, "api-2")).code == "Unavailable"


def test_a_denial_is_not_taken_to_the_next_broker(blue, start_broker, start_node):
    blue.namespace.association("api", ROLE, via="broker")
    strict, lax = start_broker(rules=[]), start_broker()
    assert start_node([strict, lax]).fetch(blue.pod_token).code == "DeniedByRule"
    assert lax.metric("podcred_broker_exchanges_total") == 0


def test_a_withdrawn_rule_stops_the_next_refresh(blue, broker, start_node, sandbox):
    blue.namespace.association("api", ROLE, via="broker")
    sandbox.fault("lifetime", seconds=12)
    credserver = start_node([broker])
    credserver.credential(blue.pod_token)
    broker.edit(rules=[])
    answer = eventually(lambda: credserver.fetch(blue.pod_token), lambda a: a.status != 200)
    assert answer.code == "DeniedByRule"
    eventually(lambda: credserver.audit(event="discarded"))


def test_a_sidecar_needs_a_rule_that_allows_it(blue, broker, authority, tmp_path, keep):
    token_file, password_file = tmp_path / "token", tmp_path / "password"
    token_file.write_text(blue.pod_token)
    flags = ["--token-file", token_file, "--role-arn", ROLE, "--auth-token-file", password_file]
    flags += ["--via", "broker", "--broker-url", broker.url, "--extra-ca", authority.ca]
    sidecar = keep(Server("sidecar", flags, tmp_path))

    def fetch():
        headers = {"Authorization": password_file.read_text()}
        return net.request("GET", f"http://{sidecar.address}/v1/credentials", headers=headers)

    assert "allowUnattested" in fetch().expect(403).text
    broker.edit(rules=[rule(allowUnattested=True)])
    eventually(lambda: fetch().code == "Ok")
