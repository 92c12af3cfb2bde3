"""`podcred issuer`, on a folder and on MinIO's S3."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import jwt, net, tls
from support.tools import podcred


def new_jwk(key_id):
    return jwt.jwk(tls.new_key("ec"), key_id)


def test_writers_at_once_lose_no_key(site):
    first, second = ([f"{colour}-{n}" for n in range(8)] for colour in ("blue", "green"))
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(site.add, first))
        assert site.owners() == [f"cluster:{name}" for name in first]
        changes = [pool.submit(site.add, name) for name in second]
        changes += [pool.submit(site.run, "remove", name) for name in first]
        for change in changes:
            change.result()
    assert site.owners() == [f"cluster:{name}" for name in second]


def test_a_refused_change_writes_nothing(site, broker_file, tmp_path):
    blue = new_jwk("blue-1")
    site.add("blue", keys=[blue])
    before = site.json("list")
    podcred("keys", "generate", tmp_path / "key.pem", "--algorithm", "es256")
    config = broker_file({"one": f"file://{tmp_path}/key.pem"})

    for expected, refused in {
        "101 EC keys": site.add("red", keys=[new_jwk(str(n)) for n in range(100)], expect=1),
        "key_ops": site.add("red", keys=[new_jwk("red") | {"key_ops": ["verify"]}], expect=1),
        "private material": site.add("red", keys=[new_jwk("red") | {"d": "AAAA"}], expect=1),
        "already published for cluster:blue": site.add("red", keys=[blue], expect=1),
        "belongs to the issuer": site.add("red", issuer="https://other.podcred.test", expect=1),
        "--replace": site.add("blue", expect=1),
        "nothing is published as bleu": site.run("remove", "bleu", expect=1),
        "cannot share an issuer": site.run("publish", "--config", config, "--prune", expect=1),
    }.items():
        assert expected in refused.stderr
    assert "would hold 2 keys" in site.add("red", "--dry-run").stdout
    assert site.json("list") == before


def test_a_rebuilt_cluster_replaces_its_keys(folder_site):
    folder_site.add("blue", keys=[new_jwk("first")])
    printed = folder_site.add("blue", "--replace", keys=[new_jwk("-second")]).stdout
    assert printed.splitlines()[:2] == ["+ -second (cluster:blue)", "- first (cluster:blue)"]
    assert folder_site.json("remove", "--key-id", "-second")["keys"] == []


def test_the_documents_are_served_as_json(s3_site, bucket):
    s3_site.add("blue", issuer=bucket.url, keys=[new_jwk("blue-1")])
    discovery = net.request("GET", f"{bucket.url}/.well-known/openid-configuration").expect(200)
    keys = net.request("GET", discovery.json["jwks_uri"]).expect(200)
    assert discovery.json["issuer"] == bucket.url
    assert [key["kid"] for key in keys.json["keys"]] == ["blue-1"]
    assert discovery.headers["Content-Type"] == keys.headers["Content-Type"] == "application/json"


def test_a_folder_holds_only_the_two_public_files(folder_site):
    folder_site.add("blue")
    files = [path for path in Path(folder_site.location).rglob("*") if path.is_file()]
    assert sorted((path.name, path.stat().st_mode & 0o777) for path in files) == [
        ("jwks.json", 0o644),
        ("openid-configuration", 0o644),
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("jwks.json", '{"keys": [', "not a JWK set"),
        ("openid-configuration", "<html>", "not a discovery document"),
        (
            "openid-configuration",
            json.dumps({"issuer": "https://id.podcred.test", "jwks_uri": "https://a/keys.json"}),
            "points to https://a/keys.json",
        ),
    ],
)
def test_files_that_it_cannot_read_are_left_alone(folder_site, name, content, expected):
    path = Path(folder_site.location, ".well-known", name)
    path.parent.mkdir(parents=True)
    path.write_text(content)
    assert expected in folder_site.add("blue", expect=1).stderr
    assert [each.read_text() for each in path.parent.iterdir()] == [content]


@pytest.mark.parametrize(
    ("suffix", "env", "expected"),
    [
        ("", {}, "nothing is published at"),
        ("-typo", {}, "NoSuchBucket"),
        ("", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
        ("", {"AWS_ACCESS_KEY_ID": None}, "no AWS credentials"),
    ],
)
def test_a_bucket_that_cannot_be_read_is_explained(bucket, minio, suffix, env, expected):
    location = f"s3://{bucket.name}{suffix}"
    done = podcred("issuer", "list", "--location", location, env=minio.variables | env, expect=1)
    assert expected in done.stderr
