"""Members' keys, and the broker's own, as they change."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from broker.fleet import Broker, new_signing_key, rule
from support import jwt, net, tls
from support.sandbox import aws_client
from support.stand_ins import Documents, Minio
from support.wait import eventually

FAILING = "podcred_broker_member_keys_failing"


@pytest.fixture
def site(authority, keep):
    return keep(Documents(authority.issue()))


def signed_by(key, key_id, member, **claims):
    """The member's request, as it would be after its cluster changed keys or issuer."""
    tokens = {"podToken": member.pod_token, "nodeToken": member.node_token}
    return member.request(
        **{field: jwt.sign(key, key_id, jwt.claims(old) | claims) for field, old in tokens.items()}
    )


def test_discovered_keys_are_cached_and_follow_a_rotation(blue, site, start_broker, authority):
    old, new = tls.new_key("ec"), tls.new_key("ec")
    site.publish_issuer(site.url, {"keys": [jwt.jwk(old, "old")]})
    member = blue.entry(issuer=site.url, jwksFile=None)
    broker = start_broker("--extra-ca", authority.ca, members=[member])

    def exchange(key, key_id):
        return broker.exchange(signed_by(key, key_id, blue, iss=site.url)).code

    eventually(lambda: exchange(old, "old") == "Ok")
    assert [exchange(old, "old") for _ in range(3)] == ["Ok"] * 3
    assert site.seen == ["/.well-known/openid-configuration", "/keys"]

    site.documents["/keys"] = {"keys": [jwt.jwk(new, "new")]}
    eventually(lambda: exchange(new, "new") == "Ok")
    assert exchange(old, "old") == "InvalidToken"


def test_keys_outlast_an_outage_and_a_reload_during_it(blue, site, start_broker, authority):
    site.documents["/keys"] = blue.cluster.jwks()
    member = blue.entry(jwksUri=f"{site.url}/keys", jwksFile=None)
    broker = start_broker("--extra-ca", authority.ca, members=[member])
    eventually(lambda: broker.exchange(blue.request()).code == "Ok")

    site.documents.clear()
    unknown = broker.exchange(signed_by(tls.new_key("ec"), "unknown", blue))
    assert unknown.code == "Unavailable" and site.address not in unknown.text
    eventually(lambda: broker.metric(FAILING, cluster="prod-blue") == 1)
    broker.edit(rules=[rule(maxDuration="2h")])
    assert broker.exchange(blue.request()).code == "Ok"

    site.documents["/keys"] = blue.cluster.jwks()
    eventually(lambda: broker.metric(FAILING, cluster="prod-blue") == 0)


def test_a_member_that_hangs_holds_up_no_other(blue, start_broker, keep):
    silent = keep(socket.create_server(("127.0.0.1", 0)))
    issuer = f"http://127.0.0.1:{silent.getsockname()[1]}"
    broker = start_broker(members=[{"name": "stuck", "issuer": issuer}, blue.entry()])
    stuck = signed_by(tls.new_key("ec"), "a", blue, iss=issuer)
    with ThreadPoolExecutor(20) as pool:
        waiting = [pool.submit(broker.exchange, stuck) for _ in range(20)]
        assert broker.exchange(blue.request()).code == "Ok"
        assert {answer.result().code for answer in waiting} == {"Unavailable"}


def test_a_pinned_key_file_is_reloaded(blue, broker):
    new = tls.new_key("ec")
    broker.replace(blue.jwks_file, json.dumps({"keys": [jwt.jwk(new, "new")]}))
    assert broker.exchange(signed_by(new, "new", blue)).code == "Ok"
    assert broker.exchange(blue.request()).code == "InvalidToken"


def test_a_rotation_under_load_fails_no_exchange(blue, start_broker, content, sandbox, tmp_path):
    replicas = [start_broker(), start_broker()]
    first, second = content["signingKeys"], {"second": new_signing_key(tmp_path, "rsa")}
    done = threading.Event()

    def load(replica):
        codes = set()
        while not done.wait(0.02):
            codes.add(replica.exchange(blue.request()).code)
        return codes

    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(load, replica) for replica in replicas * 2]
        try:
            eventually(sandbox.count)
            for step in (
                {"signingKeys": first | second},
                {"activeKey": "second"},
                {"signingKeys": second},
            ):
                for replica in replicas:
                    replica.edit(**step)
        finally:
            done.set()
    assert [codes.result() for codes in loads] == [{"Ok"}] * 4

    [published] = replicas[0].get("/.well-known/jwks.json").json["keys"]
    signers = [call["keyId"] for call in sandbox.calls() if call["outcome"] == "Ok"]
    assert signers[0] != signers[-1] == published["kid"]
    assert replicas[0].metric("podcred_broker_signing_key_active", kid=published["kid"]) == 1


def test_minio_accepts_the_brokers_tokens(blue, content, tmp_path, keep):
    # MinIO reads the keys as it starts, and only then names its role.
    address = net.free_address()
    content |= {"issuer": f"http://{address}"}
    content["signingKeys"]["second"] = new_signing_key(tmp_path, "rsa")
    with Broker(content, f"http://{address}", tmp_path, address=address) as publisher:
        minio = keep(Minio(tmp_path, f"{publisher.url}/.well-known/openid-configuration"))
    minio.client("s3").create_bucket(Bucket="ledger")
    minio.client("s3").put_object(Bucket="ledger", Key="balance", Body=b"42")

    content["rules"] = [rule(roles=[minio.role_arn], sessionTags=True)]
    broker = keep(Broker(content, minio.url, tmp_path, address=address))
    for active in ("second", "first"):
        broker.edit(activeKey=active)
        credential = broker.exchange(blue.request(roleArn=minio.role_arn)).expect(200).json
        s3 = aws_client("s3", minio.url, credential)
        assert s3.get_object(Bucket="ledger", Key="balance")["Body"].read() == b"42"
