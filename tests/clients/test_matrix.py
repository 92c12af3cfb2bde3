"""Every real client, in every mode. docs/clients.md has the same results as a table."""

from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from clients.matrix import CURRENT, OLD, Client, sidecar_of
from support import jwt
from support.sandbox import ACCOUNT
from support.stand_ins import Documents
from support.wait import eventually

TOKEN_FILE = "/var/run/secrets/podcred.dev/serviceaccount/token"

each_client = pytest.mark.parametrize("name", CURRENT)
each_mode = pytest.mark.parametrize("mode", ["node", "sidecar"])

# Text that the client shows when the trust policy refuses it.
REFUSALS = dict.fromkeys(CURRENT, "compare its trust policy") | {
    "awscrt": "AWS_AUTH_CREDENTIALS_PROVIDER_HTTP_STATUS_FAILURE",
    "js-v2": "Missing credentials in config",
    "js-v3": "Could not load credentials from any providers",
    "rust": "Non-success status from HTTP credential provider: StatusCode(403)",
}
# Text that an old client shows in node mode.
TOO_OLD = {
    "old-go": "NoCredentialProviders",
    "old-ruby": "unable to sign request without credentials set",
}


@pytest.fixture
def volumes(keep):
    """Shorter than `tmp_path`, which leaves no room for a socket's name."""
    return Path(keep(TemporaryDirectory()))


@pytest.fixture
def launch(namespace, sandbox, credserver, start_webhook, workload, keep, volumes):
    """`launch(name, mode)` gives the workload, with `.client` running in its pod's environment."""
    start_webhook(
        *("--credentials-uri", credserver.url, "--default-region", "eu-west-1"),
        *("--sidecar-image", "localhost/podcred:test", "--sts-endpoint", sandbox.url),
    )
    metadata = keep(Documents())

    def launch(name, mode):
        app = workload(mode=mode)
        moved = keep(sidecar_of(app.pod, volumes)) if mode == "sidecar" else {}
        stand_ins = {
            "AWS_ENDPOINT_URL": sandbox.url,
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata.url,
            "AWS_METADATA_ENDPOINT": metadata.url,
        }
        injected = app.pod.environment(volumes)
        assert injected["AWS_EC2_METADATA_DISABLED"] == "true"
        app.client = keep(closing(Client(name, injected | moved | stand_ins)))
        app.session = f"arn:aws:sts::{ACCOUNT}:assumed-role/{app.role.partition('/')[2]}/"
        return app

    yield launch
    assert metadata.seen == [], "the client fell back to the node's role"


@each_client
@each_mode
def test_gets_the_role(launch, sandbox, name, mode):
    app = launch(name, mode)

    for _ in range(2):
        assert app.client.who_am_i().startswith(app.session)
    assert sandbox.count() == 1


@each_client
@each_mode
def test_survives_a_rotated_token_file(launch, sandbox, volumes, name, mode):
    sandbox.fault("lifetime", seconds=20)
    app = launch(name, mode)
    assert app.client.who_am_i().startswith(app.session)

    def rotate():
        holder = app.pod.manifest["spec"].get("initContainers", [{"name": "app"}])[0]["name"]
        return jwt.claims(Path(app.pod.relocate(TOKEN_FILE, volumes, holder)).read_text())

    # A token from the same second would be no newer.
    first = sandbox.calls()[0]["claims"]
    token_id = eventually(rotate, lambda new: new["exp"] > first["exp"], interval=0.3)["jti"]

    def token_in_use():
        assert app.client.who_am_i().startswith(app.session)
        signed = sandbox.calls(action="GetCallerIdentity") + sandbox.calls(action="GetObject")
        key = signed[-1]["accessKeyId"]
        return next(c["claims"]["jti"] for c in sandbox.calls() if c["accessKeyId"] == key)

    eventually(token_in_use, token_id.__eq__, timeout=90, interval=1)


@each_client
@each_mode
def test_a_first_fetch_when_sts_takes_3_seconds(launch, sandbox, name, mode):
    sandbox.fault("latency", seconds=3, times=1)
    app = launch(name, mode)

    assert app.client.who_am_i().startswith(app.session)
    assert sandbox.count() == 1


@each_client
@each_mode
def test_what_a_refusal_shows(launch, sandbox, name, mode):
    sandbox.fault("error", status=403, code="AccessDenied")

    answer = launch(name, mode).client.who_am_i()

    assert REFUSALS[name] in answer


@pytest.mark.parametrize("name", OLD)
def test_an_old_client_gets_the_role_in_web_identity_mode(launch, name):
    app = launch(name, "web-identity")

    assert app.client.who_am_i().startswith(app.session)


@pytest.mark.parametrize("name", OLD)
def test_an_old_client_gets_nothing_in_node_mode(launch, name):
    assert TOO_OLD[name] in launch(name, "node").client.who_am_i()
