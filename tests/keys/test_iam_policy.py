"""`podcred iam-policy`. MinIO enforces the publisher's policy; moto only parses the broker's."""

import json
import secrets

import pytest

from support.tools import podcred

KEYS = {"a": "awskms://alias/a", "b": "awsssm:///podcred/b", "c": "awssm://c", "d": "file:///d.pem"}
SCOPE = ["--region", "us-east-1", "--account", "123456789012"]


def policy(*flags):
    return json.loads(podcred("iam-policy", *flags).stdout)


def actions(document):
    return {action for statement in document["Statement"] for action in statement["Action"]}


def test_the_broker_may_only_read_decrypt_and_sign(broker_file, moto):
    document = policy("--config", broker_file(KEYS), *SCOPE)
    assert actions(document) == {
        "kms:Decrypt",
        "kms:GetPublicKey",
        "kms:Sign",
        "secretsmanager:GetSecretValue",
        "ssm:GetParameter",
    }
    for statement in document["Statement"]:
        assert "Condition" in statement or "*" not in "".join(statement["Resource"])
    name = secrets.token_hex(4)
    made = moto.client("iam").create_policy(PolicyName=name, PolicyDocument=json.dumps(document))
    assert made["Policy"]["PolicyName"] == name


def test_the_publishers_policy_is_enough_and_stays_in_its_prefix(s3_site, bucket, minio):
    document = policy("--publisher", bucket.location, *SCOPE)
    # MinIO has no AWS KMS, and refuses a policy that names it.
    document["Statement"] = [s for s in document["Statement"] if s["Action"][0].startswith("s3:")]
    session = minio.client("sts").assume_role(
        RoleArn="arn:aws:iam::123456789012:role/unused",
        RoleSessionName="publisher",
        Policy=json.dumps(document),
    )["Credentials"]
    s3_site.env |= {
        "AWS_ACCESS_KEY_ID": session["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": session["SecretAccessKey"],
        "AWS_SESSION_TOKEN": session["SessionToken"],
    }
    s3_site.add("blue")
    s3_site.add("green")
    s3_site.run("remove", "blue")
    assert s3_site.owners() == ["cluster:green"]

    s3_site.location += "-other"
    assert "podcred iam-policy --publisher" in s3_site.add("blue", expect=1).stderr


def test_a_named_kms_key_replaces_the_wildcard(broker_file):
    key = "arn:aws:kms:us-east-1:123456789012:key/1234abcd-12ab-34cd-56ef-1234567890ab"
    flags = ["--config", broker_file({"b": KEYS["b"]}), *SCOPE, "--kms-key"]
    assert policy(*flags, key)["Statement"][1]["Resource"] == [key]
    assert "not an alias" in podcred("iam-policy", *flags, "alias/a", expect=2).stderr


@pytest.mark.parametrize(
    ("key", "expected"), [("b", "add --region"), ("c", "add --account"), ("d", "no role or policy")]
)
def test_what_it_had_to_guess_is_said(broker_file, key, expected):
    assert expected in podcred("iam-policy", "--config", broker_file({key: KEYS[key]})).stderr
