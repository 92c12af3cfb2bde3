"""Two real API servers, with different issuers and keys, behind one broker."""

import json
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from broker.fleet import ISSUER, ROLE, Member, rule
from support import jwt
from support.namespace import Namespace
from support.sandbox import ACCOUNT
from support.tools import podcred


@pytest.fixture(scope="module")
def second_cluster(new_cluster):
    return new_cluster(key="ec", crds=False)


@pytest.fixture
def green(blue, second_cluster, tmp_path, keep):
    """Its namespace, accounts, pods and node have the very names of blue's."""
    return Member("prod-green", keep(Namespace(second_cluster, name=blue.namespace.name)), tmp_path)


def test_a_cluster_is_replaced_and_the_trust_policy_never_changes(
    blue, green, start_broker, sandbox
):
    broker = start_broker(rules=[rule(sessionTags=True, tags={"team": "payments"})])
    namespace = blue.namespace.name
    flags = ["--broker-issuer", ISSUER, "--clusters", "prod-*", "--account", ACCOUNT]
    policy = podcred("trust-policy", f"{namespace}/api", *flags, "--session-tags").stdout
    sandbox.put_role(ROLE, json.loads(policy), max_session=43200)

    assert broker.exchange(blue.request()).code == "Ok"
    assert broker.exchange(green.request()).code == "InvalidToken"

    broker.edit(members=[blue.entry(), green.entry()])
    credential = broker.exchange(green.request(durationSeconds=43200)).expect(200).json
    life = datetime.fromisoformat(credential["Expiration"]) - datetime.now(UTC)
    assert timedelta(hours=11, minutes=50) < life <= timedelta(hours=12)
    session = f"arn:aws:sts::{ACCOUNT}:assumed-role/payments-api/prod-green.{namespace}.api-0"
    assert sandbox.identity(credential)["Arn"] == session
    assert sandbox.calls()[-1]["tags"] == {
        "eks-cluster-name": "prod-green",
        "kubernetes-namespace": namespace,
        "kubernetes-service-account": "api",
        "kubernetes-pod-name": "api-0",
        "kubernetes-pod-uid": green.pod.uid,
        "team": "payments",
    }

    broker.edit(members=[green.entry()])
    assert broker.exchange(blue.request()).code == "InvalidToken"
    assert broker.exchange(green.request()).code == "Ok"

    broker.edit(members=[blue.entry(name="dev-1")])
    assert broker.exchange(blue.request()).code == "StsDenied"
    assert sandbox.calls()[-1]["subject"] == f"dev-1:{namespace}:api"
    assert sandbox.count("AssumeRole") == 0


def test_one_member_cannot_pass_for_another(blue, green, start_broker, sandbox):
    broker = start_broker(members=[blue.entry(), green.entry()])
    claims = jwt.claims(blue.pod_token)
    forged = green.cluster.resign(green.pod_token, **claims)
    under_blues_key_id = ".".join([*blue.pod_token.split(".")[:2], forged.split(".")[2]])
    forged_node = green.cluster.resign(green.node_token, **jwt.claims(blue.node_token))

    for body in [
        blue.request(nodeToken=green.node_token),
        blue.request(nodeToken=forged_node),
        blue.request(podToken=forged, nodeToken=forged_node),
        blue.request(podToken=under_blues_key_id),
    ]:
        assert broker.exchange(body).expect(401).code == "InvalidToken"
    assert sandbox.count() == 0
    assert [broker.exchange(member.request()).code for member in (blue, green)] == ["Ok", "Ok"]


def test_members_that_share_an_issuer_are_told_apart_by_their_keys(
    blue, green, start_broker, sandbox
):
    issuer = blue.cluster.issuer
    green.pod_token = green.cluster.resign(green.pod_token, iss=issuer)
    green.node_token = green.cluster.resign(green.node_token, iss=issuer)
    broker = start_broker(members=[blue.entry(), green.entry(issuer=issuer)])

    for member in (blue, green):
        broker.exchange(member.request()).expect(200)
        assert sandbox.calls()[-1]["subject"].startswith(f"{member.name}:")
    assert broker.exchange(blue.request(nodeToken=green.node_token)).code == "InvalidToken"

    unpinned = [blue.entry(), green.entry(issuer=issuer, jwksFile=None)]
    broker.replace(broker.file, yaml.safe_dump(broker.content | {"members": unpinned}), "failure")
    assert "pin the keys of each with jwksFile" in broker.stderr
