"""From `kubectl apply` to an SDK that acts as a role in another account."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
import yaml

from support.cluster import manifest
from support.namespace import Pod
from support.sandbox import ACCOUNT, aws_client
from support.servers import Credserver
from support.stand_ins import Documents, Minio
from support.tools import need, run
from support.wait import eventually

BOTO3 = "import boto3; print(boto3.client('sts').get_caller_identity()['Arn'])"


def apply_workload(namespace, role, **spec):
    documents = [
        manifest("ServiceAccount", "api"),
        manifest("IamRoleAssociation", "api", spec={"roleArn": role, **spec}),
        namespace.pod_manifest("api-0", "api"),
    ]
    text = yaml.safe_dump_all(documents)
    namespace.cluster.kubectl("apply", "-n", namespace.name, "-f", "-", stdin=text)
    return Pod(namespace, namespace.get("Pod", "api-0"))


def test_the_cli_and_boto3_act_as_the_role_after_one_call_to_sts(
    cluster, namespace, sandbox, credserver, start_webhook, keep, tmp_path
):
    issuer_site = keep(Documents())
    issuer_site.publish_issuer(cluster.issuer, cluster.jwks())
    at = cluster.issuer.replace("https://oidc.podcred.test", issuer_site.url)
    sandbox.provider(cluster.issuer, at=at)
    role = f"arn:aws:iam::{ACCOUNT}:role/team/payments-api"
    sandbox.role(cluster.issuer, namespace.subject("api"), arn=role)
    start_webhook("--credentials-uri", credserver.url, "--default-region", "eu-west-1")

    pod = apply_workload(namespace, role, duration="12h")
    env = pod.environment(tmp_path) | {"AWS_ENDPOINT_URL": sandbox.url}
    from_cli = json.loads(run(need("aws"), "sts", "get-caller-identity", env=env).stdout)
    from_boto3 = run(sys.executable, "-c", BOTO3, env=env).stdout.strip()

    session = f"arn:aws:sts::{ACCOUNT}:assumed-role/payments-api/test.{namespace.name}.api-0"
    assert (from_cli["Account"], from_cli["Arn"], from_boto3) == (ACCOUNT, session, session)
    [call] = sandbox.calls()
    assert (call["roleArn"], call["duration"]) == (role, 12 * 3600)
    assert sandbox.count("AssumeRole") == 0


def test_a_credential_from_minios_sts_reads_an_object(
    cluster, namespace, start_webhook, keep, tmp_path
):
    site = keep(Documents())
    discovery_url = site.publish_issuer(cluster.issuer, cluster.jwks(), at=site.url)
    minio = keep(Minio(tmp_path, discovery_url))
    administrator = minio.client("s3")
    administrator.create_bucket(Bucket="ledger")
    administrator.put_object(Bucket="ledger", Key="total", Body=b"42")
    credserver = keep(Credserver(namespace, minio.url, [], tmp_path))
    start_webhook("--credentials-uri", credserver.url, "--default-region", "us-east-1")

    pod = apply_workload(namespace, minio.role_arn)
    env = pod.environment(tmp_path) | {"AWS_ENDPOINT_URL": minio.url}

    assert run(need("aws"), "s3", "cp", "s3://ledger/total", "-", env=env).stdout == "42"
    stranger = aws_client("s3", minio.url, credserver.credential(pod.token()) | {"Token": "x"})
    with pytest.raises(stranger.exceptions.ClientError, match="InvalidToken"):
        stranger.get_object(Bucket="ledger", Key="total")


def test_the_answer_is_what_every_sdk_reads(workload, credserver, sandbox):
    api = workload(duration="90m")

    answer = credserver.fetch(api.token).expect(200)

    assert answer.headers["Content-Type"] == "application/json"
    assert set(answer.json) == {
        "AccessKeyId",
        "SecretAccessKey",
        "Token",
        "Expiration",
        "AccountId",
    }
    assert answer.json["AccountId"] == sandbox.identity(answer.json)["Account"] == ACCOUNT
    expires = datetime.strptime(answer.json["Expiration"], "%Y-%m-%dT%H:%M:%SZ").replace(tzinfo=UTC)
    issued = datetime.fromisoformat(sandbox.calls()[0]["time"])
    assert (expires - issued).total_seconds() == pytest.approx(90 * 60, abs=30)
    assert credserver.credential(f"Bearer {api.token}") == answer.json


def test_the_session_name_and_policies_reach_sts(workload, credserver, sandbox, namespace):
    statement = {"Effect": "Allow", "Action": "s3:GetObject", "Resource": "*"}
    policy = {"Version": "2012-10-17", "Statement": [statement]}
    managed = [f"arn:aws:iam::{ACCOUNT}:policy/reader"]
    api = workload(
        sessionName="{pod}@{node}", sessionPolicy=json.dumps(policy), sessionPolicyArns=managed
    )

    credserver.credential(api.token)

    [call] = sandbox.calls()
    assert call["sessionName"] == f"api@{namespace.node}"
    assert (json.loads(call["policy"]), call["policyArns"]) == (policy, managed)


def test_200_first_fetches_at_once_make_one_call(workload, credserver, sandbox):
    api = workload()
    sandbox.fault("latency", seconds=1)

    with ThreadPoolExecutor(200) as pool:
        credentials = list(pool.map(credserver.credential, [api.token] * 200))

    [call] = sandbox.calls()
    assert {each["AccessKeyId"] for each in credentials} == {call["accessKeyId"]}


def test_the_call_outlives_a_client_that_hangs_up(workload, credserver, sandbox):
    api = workload()
    sandbox.fault("latency", seconds=1.5)

    with pytest.raises(TimeoutError):
        credserver.fetch(api.token, timeout=0.5)

    [call] = eventually(sandbox.calls, lambda calls: any(c["outcome"] == "Ok" for c in calls))
    assert credserver.credential(api.token)["AccessKeyId"] == call["accessKeyId"]
    assert sandbox.count() == 1


def test_two_pods_of_one_service_account_get_a_session_each(workload, namespace, credserver):
    api = workload()
    twin = namespace.pod("twin", "api")

    keys = [credserver.credential(token)["AccessKeyId"] for token in (api.token, twin.token())]

    assert keys[0] != keys[1]
