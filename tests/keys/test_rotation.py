"""`podcred keys list` reads the published set over HTTP, and names each step."""

import json
import time

import pytest

from support import net
from support.process import Server
from support.tools import podcred


@pytest.fixture
def keys(tmp_path):
    uris = {name: f"file://{tmp_path}/{name}.pem" for name in ("old", "new")}
    for uri in uris.values():
        podcred("keys", "generate", uri, "--algorithm", "es256")
    return uris


def status(config, *flags, expect=0):
    done = podcred("keys", "list", "--config", config, "-o", "json", *flags, expect=expect)
    listed = json.loads(done.stdout)
    states = {key["name"]: key["state"] for key in listed["keys"]}
    return states, listed["next"] and listed["next"]["step"]


def test_each_step_is_named_in_turn(keys, broker_file, bucket, s3_site):
    def edit(names, active):
        return broker_file({name: keys[name] for name in names}, active, issuer=bucket.url)

    config = edit(["old"], "old")
    assert status(config, expect=1) == ({"old": "unpublished"}, "publish")
    s3_site.run("publish", "--config", config)
    assert status(config) == ({"old": "active"}, None)

    edit(["old", "new"], "new")
    assert status(config, expect=1)[0]["new"] == "unpublished"
    edit(["old", "new"], "old")
    assert status(config, "--wait", "0s") == ({"old": "active", "new": "unpublished"}, "publish")
    time.sleep(1)  # A key's date is in whole seconds.
    s3_site.run("publish", "--config", config)
    assert status(config) == ({"old": "active", "new": "waiting"}, "wait")
    assert status(config, "--wait", "0s") == ({"old": "active", "new": "ready"}, "activate")

    edit(["old", "new"], "new")
    assert status(config) == ({"old": "previous", "new": "active"}, "retire")
    assert "Next: retire old" in podcred("keys", "list", "--config", config).stdout
    edit(["new"], "new")
    assert "stays published" in s3_site.run("publish", "--config", config).stderr
    assert status(config) == ({"new": "active"}, "prune")
    assert len(s3_site.json("publish", "--config", config, "--prune")["removed"]) == 1
    assert status(config) == ({"new": "active"}, None)


def test_a_broker_that_serves_its_own_keys(keys, broker_file, folder_site, tmp_path, keep):
    address = net.free_address()
    config = broker_file(keys, "old", issuer=f"http://{address}/fleet")
    keep(
        Server("broker", ["--config", config, "--sts-region=eu-west-1"], tmp_path, address=address)
    )
    assert status(config) == ({"old": "active", "new": "published"}, "activate-or-retire")

    assert len(folder_site.json("publish", "--broker-url", f"http://{address}")["added"]) == 2
    assert folder_site.json("publish", "--config", config)["added"] == []


def test_a_set_that_sts_would_refuse_counts_as_unpublished(
    keys, broker_file, bucket, s3_site, minio
):
    config = broker_file(keys, "old", issuer=bucket.url)
    s3_site.run("publish", "--config", config)
    stored = net.request("GET", f"{bucket.url}/.well-known/jwks.json").json
    stored["keys"][0]["key_ops"] = ["verify"]
    path = "fleet/.well-known/jwks.json"
    minio.client("s3").put_object(Bucket=bucket.name, Key=path, Body=json.dumps(stored))

    assert "key_ops" in podcred("keys", "list", "--config", config, expect=1).stderr
    assert "key_ops" in s3_site.run("list", expect=1).stderr
