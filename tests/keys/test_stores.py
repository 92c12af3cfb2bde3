"""One suite for the four key stores. The three in AWS are moto's."""

import base64
import json
import secrets
import stat
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import Prehashed
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from support import net, tls
from support.process import Server
from support.tools import need, podcred, run

ROLE = "arn:aws:iam::222222222222:role/api"
SCHEMES = ["file://{}/", "awskms://alias/", "awsssm:///podcred/", "awssm://podcred/"]


@pytest.fixture(params=SCHEMES, ids=lambda scheme: scheme.partition(":")[0])
def new_uri(request, tmp_path):
    return lambda: request.param.format(tmp_path) + f"key-{secrets.token_hex(4)}"


@pytest.fixture
def generate(moto):
    def generate(uri, *flags):
        done = podcred("keys", "generate", uri, *flags, "-o", "json", env=moto.variables)
        return json.loads(done.stdout)

    return generate


@pytest.fixture
def published_id(broker_file, tmp_path, moto):
    """The id of the key at a URI, as another process reads it back."""

    def read(uri, **env):
        flags = ["--config", broker_file({"one": uri}), "--location", tmp_path / "site"]
        done = podcred("issuer", "publish", *flags, "--dry-run", "-ojson", env=moto.variables | env)
        return json.loads(done.stdout)["added"][0]["id"]

    return read


@pytest.fixture
def exchange(broker_file, namespace, sandbox, tmp_path):
    """Has a broker sign for a pod, to an STS that knows only `jwk`. Returns who the pod becomes."""
    (tmp_path / "blue.json").write_text(json.dumps(namespace.cluster.jwks()))
    member = {"name": "blue", "issuer": namespace.cluster.issuer, "jwksFile": "blue.json"}
    everything = {"clusters": ["*"], "namespaces": ["*"], "serviceAccounts": ["*"]}
    request = {"podToken": namespace.pod("api").token("podcred"), "roleArn": ROLE}

    def exchange(uris, active, jwk, env, **rule):
        issuer = f"https://id.podcred.test/{active}"
        sandbox.provider(issuer, jwks={"keys": [jwk]})
        sandbox.role(issuer, f"blue:{namespace.name}:*", arn=ROLE, also_allow=["sts:TagSession"])
        rules = [{**everything, **rule, "roles": [ROLE], "allowUnattested": True}]
        config = broker_file(uris, active, issuer=issuer, members=[member], rules=rules)
        flags = ["--config", config, "--sts-endpoint", sandbox.url]
        with Server("broker", flags, tmp_path, env) as broker:
            answer = net.request("POST", f"http://{broker.address}/v1/exchange", body=request)
        return sandbox.identity(answer.expect(200).json)["Arn"]

    return exchange


def test_sts_takes_the_tokens_of_each_kind_of_key(new_uri, generate, exchange, moto):
    uris = {algorithm: new_uri() for algorithm in ("RS256", "ES256", "ES384")}
    made = {name: generate(uri, "--algorithm", name) for name, uri in uris.items()}
    for algorithm, key in made.items():
        assert key["algorithm"] == algorithm
        assert "assumed-role/api/" in exchange(uris, algorithm, key["jwk"], moto.variables)


class DigestSigner(BaseHTTPRequestHandler):
    """KMS's `Sign` with `MessageType=DIGEST`, which moto gets wrong."""

    def do_POST(self):
        key = self.server.key
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if asked.get("MessageType") == "DIGEST":
            digest = base64.b64decode(asked["Message"])
            field, value = "Signature", key.sign(digest, ec.ECDSA(Prehashed(hashes.SHA256())))
        else:
            form = Encoding.DER, PublicFormat.SubjectPublicKeyInfo
            field, value = "PublicKey", key.public_key().public_bytes(*form)
        answer = {"KeyId": "a", "KeyUsage": "SIGN_VERIFY", field: base64.b64encode(value).decode()}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def test_a_token_too_long_for_kms_is_signed_by_its_digest(exchange, broker_file, moto, tmp_path):
    with HTTPServer(("127.0.0.1", 0), DigestSigner) as kms:
        kms.key = tls.new_key("ec")
        threading.Thread(target=kms.serve_forever, daemon=True).start()
        env = moto.variables | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{kms.server_port}"}
        uris = {"one": "awskms://alias/one"}
        flags = ["--config", broker_file(uris), "--location", tmp_path]
        podcred("issuer", "publish", *flags, env=env)
        [jwk] = json.loads((tmp_path / ".well-known/jwks.json").read_text())["keys"]
        tags = {f"tag-{n}": "a" * 200 for n in range(14)}
        assert "assumed-role/api/" in exchange(uris, "one", jwk, env, sessionTags=True, tags=tags)
        kms.shutdown()


def test_a_key_is_never_overwritten(new_uri, generate, published_id, moto):
    uri = new_uri()
    first = generate(uri, "--algorithm", "es256")
    again = podcred("keys", "generate", uri, "--algorithm", "es256", env=moto.variables, expect=1)
    assert "never overwritten" in again.stderr
    assert published_id(uri) == first["id"]


def test_a_missing_key_is_named_with_the_remedy(new_uri, broker_file, moto):
    uri = new_uri()
    config = broker_file({"2027": uri})
    error = podcred("keys", "list", "--config", config, env=moto.variables, expect=1).stderr
    assert f"signingKeys.2027: {uri}: there is no such key" in error


def test_an_arn_brings_its_own_region(generate, published_id, moto):
    name = secrets.token_hex(4)
    ids = [generate(f"{scheme}{name}", "--algorithm", "es256")["id"] for scheme in SCHEMES[1:]]
    arns = [
        "awskms://" + moto.client("kms").describe_key(KeyId=f"alias/{name}")["KeyMetadata"]["Arn"],
        "awsssm://" + moto.client("ssm").get_parameter(Name=f"/podcred/{name}")["Parameter"]["ARN"],
        "awssm://"
        + moto.client("secretsmanager").describe_secret(SecretId=f"podcred/{name}")["ARN"],
    ]
    assert [published_id(arn, AWS_REGION="eu-west-1") for arn in arns] == ids


def test_a_stored_key_is_encrypted_with_the_kms_key_asked_for(generate, moto):
    key = moto.client("kms").create_key()["KeyMetadata"]["Arn"]
    name = secrets.token_hex(4)
    for scheme in ("awsssm", "awssm"):
        generate(f"{scheme}://{name}", "--algorithm", "es256", "--kms-key", key)
    [parameter] = moto.client("ssm").get_parameter_history(Name=name)["Parameters"]
    assert (parameter["Type"], parameter["KeyId"]) == ("SecureString", key)
    assert moto.client("secretsmanager").describe_secret(SecretId=name)["KmsKeyId"] == key


@pytest.mark.parametrize(
    ("spec", "usage", "expected"),
    [
        ("RSA_2048", "ENCRYPT_DECRYPT", "not for signing"),
        ("ECC_SECG_P256K1", "SIGN_VERIFY", "P-256 or P-384"),
    ],
)
def test_a_kms_key_of_the_wrong_kind_is_refused(spec, usage, expected, broker_file, moto):
    key = moto.client("kms").create_key(KeySpec=spec, KeyUsage=usage)
    config = broker_file({"one": f"awskms://{key['KeyMetadata']['KeyId']}"})
    assert (
        expected in podcred("keys", "list", "--config", config, env=moto.variables, expect=1).stderr
    )


def test_a_new_file_is_private_and_its_key_is_not_printed(tmp_path):
    done = podcred("keys", "generate", "keys/one.pem", cwd=tmp_path)
    path = tmp_path / "keys/one.pem"
    assert f"file://{path}" in done.stdout
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert path.read_text().splitlines()[5] not in done.stdout + done.stderr
    assert "2048 bit" in run(need("openssl"), "pkey", "-in", path, "-noout", "-text").stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("genrsa -traditional 2048", '"algorithm": "RS256"'),
        ("ecparam -genkey -name prime256v1", '"algorithm": "ES256"'),
        ("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384", '"algorithm": "ES384"'),
        ("genrsa 1024", "2048 bits or more"),
        ("genpkey -algorithm ed25519", "2048 bits or more"),
        ("ecparam -genkey -name secp256k1", "P-256 or P-384"),
        ("genrsa -traditional -aes128 -passout pass:secret 2048", "passphrase"),
    ],
)
def test_a_key_from_openssl_works_or_is_explained(command, expected, broker_file, tmp_path):
    path = tmp_path / "key.pem"
    path.write_text(run(need("openssl"), *command.split()).stdout)
    flags = ["--config", broker_file({"one": f"file://{path}"}), "--location", tmp_path]
    done = podcred("issuer", "publish", *flags, "-ojson", expect=None)
    assert expected in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("args", "env", "expected"),
    [
        (["awssm://key"], {"AWS_REGION": None, "AWS_DEFAULT_REGION": None}, "set AWS_REGION"),
        (["awssm://key"], {"AWS_ACCESS_KEY_ID": None}, "credentials"),
        (["awskms://1234abcd-12ab-34cd-56ef-1234567890ab"], {}, "name an alias"),
        (["awskms://alias/key", "--kms-key", "alias/other"], {}, "only a parameter or a secret"),
    ],
)
def test_a_key_that_cannot_be_made_is_explained(args, env, expected, moto):
    done = podcred(
        "keys", "generate", *args, "--algorithm=es256", env=moto.variables | env, expect=1
    )
    assert expected in done.stderr
