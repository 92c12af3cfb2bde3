"""`podcred trust-policy`, held against the STS emulator, OpenTofu and cfn-lint."""

import json

import pytest
from botocore.exceptions import ClientError

from support.sandbox import ACCOUNT, aws_client
from support.tools import need, podcred, run

BROKER = ["--broker-issuer", "https://id.example.com", "--clusters", "prod-*"]
MIGRATION = [
    *("payments/api", "--account", ACCOUNT, "--duration", "12h", *BROKER, "--session-tags"),
    *("--source-identity", "--issuer", "https://oidc.eks.eu-west-1.amazonaws.com/id/EXAMPLE"),
]
CHINESE = """
apiVersion: podcred.dev/v1alpha1
kind: IamRoleAssociation
metadata: {name: api, namespace: payments}
spec: {roleArn: "arn:aws-cn:iam::012345678901:role/team/api", duration: 4h}
"""


def admits(sandbox, role, token):
    sts = aws_client("sts", sandbox.url, {"AccessKeyId": "unused", "SecretAccessKey": "unused"})
    try:
        sts.assume_role_with_web_identity(
            RoleArn=role, RoleSessionName="t1", WebIdentityToken=token
        )
    except ClientError as error:
        assert error.response["Error"]["Code"] == "AccessDenied"
        return False
    return True


def test_sts_admits_the_service_account_and_no_other(cluster, namespace, sandbox):
    role = f"arn:aws:iam::{ACCOUNT}:role/api"
    for name in ("api", "api-2"):
        namespace.service_account(name)
    namespace.association("api", role)
    printed = podcred("trust-policy", f"{namespace.name}/api", "--kubeconfig", cluster.kubeconfig)
    assert f"--url {cluster.issuer} --client-id-list sts.amazonaws.com" in printed.stderr
    sandbox.provider(cluster.issuer, jwks=cluster.jwks(), audiences=["sts.amazonaws.com", "other"])
    sandbox.put_role(role, json.loads(printed.stdout))

    def token(name, audience="sts.amazonaws.com"):
        return cluster.token(namespace.name, name, audience=audience)

    assert admits(sandbox, role, token("api"))
    assert not admits(sandbox, role, token("api-2"))
    assert not admits(sandbox, role, token("api", "other"))


def test_sts_reads_the_wildcard_in_the_cluster_alone(cluster, namespace, sandbox):
    role = f"arn:aws:iam::{ACCOUNT}:role/api"
    policy = podcred("trust-policy", "payments/api", "--account", ACCOUNT, *BROKER).stdout
    sandbox.provider("https://id.example.com", jwks=cluster.jwks())
    sandbox.put_role(role, json.loads(policy))
    token = cluster.token(namespace.name, "default", audience="sts.amazonaws.com")
    subjects = {
        "prod-blue:payments:api": True,
        "dev-1:payments:api": False,
        "prod-blue:not-payments:api": False,
        "prod-blue:payments:api-2": False,
    }
    signed = {s: cluster.resign(token, iss="https://id.example.com", sub=s) for s in subjects}
    assert {subject: admits(sandbox, role, signed[subject]) for subject in subjects} == subjects


def test_terraform_is_as_tofu_formats_it():
    printed = podcred("trust-policy", *MIGRATION, "-o", "terraform").stdout
    assert run(need("tofu"), "fmt", "-", stdin=printed).stdout == printed
    assert printed.count('resource "aws_iam_openid_connect_provider"') == 2
    assert '["prod-*:payments:api"]' in printed
    assert "max_session_duration = 43200" in printed


def test_cloudformation_passes_cfn_lint(tmp_path):
    template = tmp_path / "role.json"
    template.write_text(podcred("trust-policy", *MIGRATION, "-o", "cloudformation").stdout)
    run(need("cfn-lint"), template)
    role = json.loads(template.read_text())["Resources"]["Role"]["Properties"]
    assert role["AssumeRolePolicyDocument"] == json.loads(
        podcred("trust-policy", *MIGRATION).stdout
    )
    assert [s["Action"] for s in role["AssumeRolePolicyDocument"]["Statement"]] == [
        "sts:AssumeRoleWithWebIdentity",
        ["sts:AssumeRoleWithWebIdentity", "sts:TagSession", "sts:SetSourceIdentity"],
    ]


def test_manifests_give_the_partition_account_path_and_duration():
    args = ("payments/api", "-f", "-", *BROKER, "-o", "cloudformation")
    template = json.loads(podcred("trust-policy", *args, stdin=CHINESE).stdout)
    role = template["Resources"]["Role"]["Properties"]
    assert (role["Path"], role["RoleName"], role["MaxSessionDuration"]) == ("/team/", "api", 14400)
    assert role["AssumeRolePolicyDocument"]["Statement"][0]["Principal"] == {
        "Federated": "arn:aws-cn:iam::012345678901:oidc-provider/id.example.com"
    }


@pytest.mark.parametrize(
    ("args", "status", "said"),
    [
        (["payments/*", "--account", ACCOUNT, *BROKER], 2, "write NAMESPACE/NAME"),
        (["payments/api", "--account", ACCOUNT, *BROKER[:3], "prod-*:*"], 2, "glob of cluster"),
        (["payments/api", "--account", ACCOUNT, *BROKER[:2]], 2, "--clusters"),
        (["payments/api", "--account", "12345678901", *BROKER], 1, "twelve digits"),
        (["payments/api", "-f", "-"], 1, "add --issuer URL"),
        (["payments/web", "-f", "-", *BROKER], 1, "add --account ID"),
    ],
)
def test_a_bad_call_prints_no_policy(args, status, said):
    done = podcred("trust-policy", *args, stdin=CHINESE, expect=status)
    assert said in done.stderr
    assert done.stdout == ""
