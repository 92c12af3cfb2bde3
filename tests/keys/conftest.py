import json
import secrets
from types import SimpleNamespace

import pytest

from support import jwt, tls
from support.tools import podcred

ISSUER = "https://id.podcred.test"


@pytest.fixture
def broker_file(tmp_path):
    """`broker_file(keys, active, **fields)` writes the file, and returns its path."""

    def write(keys, active=None, **fields):
        content = {"issuer": ISSUER, "signingKeys": keys, "activeKey": active or next(iter(keys))}
        path = tmp_path / "broker.yaml"
        path.write_text(json.dumps(content | fields))
        return path

    return write


@pytest.fixture
def bucket(minio):
    """A bucket whose objects anyone may read, as STS must."""
    name, s3 = f"id-{secrets.token_hex(4)}", minio.client("s3")
    s3.create_bucket(Bucket=name)
    statement = {
        "Effect": "Allow",
        "Principal": {"AWS": ["*"]},
        "Action": ["s3:GetObject"],
        "Resource": [f"arn:aws:s3:::{name}/*"],
    }
    policy = {"Version": "2012-10-17", "Statement": [statement]}
    s3.put_bucket_policy(Bucket=name, Policy=json.dumps(policy))
    return SimpleNamespace(
        name=name, location=f"s3://{name}/fleet", url=f"{minio.url}/{name}/fleet"
    )


class Site:
    """`podcred issuer` on one location."""

    def __init__(self, location, env, folder):
        self.location, self.env, self.folder = str(location), env, folder

    def run(self, *args, expect=0):
        return podcred("issuer", *args, "--location", self.location, env=self.env, expect=expect)

    def json(self, *args):
        return json.loads(self.run(*args, "-o", "json").stdout)

    def owners(self):
        return sorted(key["owner"] for key in self.json("list")["keys"])

    def add(self, name, *flags, keys=None, issuer=ISSUER, expect=0):
        """Adds a cluster from a file, which by default holds one new key."""
        path = self.folder / f"{name}.json"
        keys = keys or [jwt.jwk(tls.new_key("ec"), secrets.token_hex(4))]
        path.write_text(json.dumps({"keys": keys}))
        return self.run("add", name, "--jwks-file", path, "--issuer", issuer, *flags, expect=expect)


@pytest.fixture
def folder_site(tmp_path):
    return Site(tmp_path / "site", None, tmp_path)


@pytest.fixture
def s3_site(bucket, minio, tmp_path):
    return Site(bucket.location, minio.variables, tmp_path)


@pytest.fixture(params=["folder_site", "s3_site"])
def site(request):
    return request.getfixturevalue(request.param)
