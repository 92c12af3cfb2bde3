"""The sandbox is as strict as STS's contract. Everything else leans on that."""

import http.client
import json
import time
from urllib.parse import urlencode

import pytest
from botocore.exceptions import ClientError

from support import jwt, net, tls
from support.sandbox import ACCOUNT, ASSUME, Sandbox, aws_client, trust_policy
from support.stand_ins import Documents

ISSUER = "https://issuer.podcred.test/id"
HOST = "issuer.podcred.test/id"
ROLE = f"arn:aws:iam::{ACCOUNT}:role/team/api"
AWS = "https://aws.amazon.com/"
KEYS = {"rsa": tls.new_key("rsa"), "ec": tls.new_key("ec")}
JWKS = {"keys": [jwt.jwk(key, name) for name, key in KEYS.items()]}
POLICY = '{"Version":"2012-10-17","Statement":[]}'
ANONYMOUS = {"AccessKeyId": "none", "SecretAccessKey": "none"}


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("sandbox")) as sandbox:
        yield sandbox


@pytest.fixture
def sts(process):
    process.heal()
    process.provider(ISSUER, jwks=JWKS)
    process.role(ISSUER, "app", arn=ROLE, max_session=7200)
    return process


def token(claims=None, key="rsa", key_id=None):
    now = int(time.time())
    usual = {"iss": ISSUER, "sub": "app", "aud": ["sts.amazonaws.com"], "iat": now, "exp": now + 60}
    claims = {name: value for name, value in (usual | (claims or {})).items() if value is not None}
    return jwt.sign(KEYS[key], key_id or key, claims)


def send(sts, claims=None, timeout=30, **parameters):
    form = {
        "Action": ASSUME,
        "Version": "2011-06-15",
        "RoleArn": ROLE,
        "RoleSessionName": "session",
        "WebIdentityToken": token(claims),
    }
    return net.request("POST", sts.url, body=urlencode(form | parameters).encode(), timeout=timeout)


def outcome(sts, claims=None, **parameters):
    answer = send(sts, claims, **parameters)
    return "Ok" if answer.status == 200 else answer.text.split("<Code>")[1].split("<")[0]


def assume(sts, claims=None, **parameters):
    answer = aws_client("sts", sts.url, ANONYMOUS).assume_role_with_web_identity(
        RoleArn=ROLE, RoleSessionName="session", WebIdentityToken=token(claims), **parameters
    )
    return answer["Credentials"] | {"Token": answer["Credentials"]["SessionToken"]}


def error_of(call, *args, **keywords):
    with pytest.raises(ClientError) as refusal:
        call(*args, **keywords)
    return refusal.value.response["Error"]["Code"]


def test_an_sdk_gets_a_credential_that_only_its_own_secret_proves(sts):
    credential = assume(sts, DurationSeconds=7200, Policy=POLICY)

    assert sts.identity(credential)["Arn"] == f"arn:aws:sts::{ACCOUNT}:assumed-role/api/session"
    assert credential["Expiration"].timestamp() == pytest.approx(time.time() + 7200, abs=120)
    call = sts.calls()[-1]
    assert (call["subject"], call["duration"], call["policy"]) == ("app", 7200, POLICY)
    assert call["accessKeyId"] == credential["AccessKeyId"]
    assert error_of(sts.identity, credential | {"SecretAccessKey": "x"}) == "SignatureDoesNotMatch"
    assert error_of(sts.identity, credential | {"Token": None}) == "InvalidClientTokenId"
    sts.fault("lifetime", seconds=0)
    assert error_of(sts.identity, assume(sts)) == "ExpiredToken"


def arns(count, account=ACCOUNT):
    return {
        f"PolicyArns.member.{n + 1}.arn": f"arn:aws:iam::{account}:policy/p{n}"
        for n in range(count)
    }


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"DurationSeconds": 900}, "Ok"),
        ({"DurationSeconds": 899}, "ValidationError"),
        ({"DurationSeconds": 7201}, "ValidationError"),
        ({"RoleSessionName": "s" * 64}, "Ok"),
        ({"RoleSessionName": "s" * 65}, "ValidationError"),
        ({"RoleSessionName": "s"}, "ValidationError"),
        ({"RoleSessionName": "a:b"}, "ValidationError"),
        ({"RoleArn": ROLE.replace("team/", "")}, "AccessDenied"),
        ({"RoleArn": ROLE.replace(ACCOUNT, "3" * 12)}, "InvalidIdentityToken"),
        ({"ProviderId": "www.amazon.com"}, "ValidationError"),
        ({"WebIdentityToken": "x" * 20001}, "ValidationError"),
        ({"WebIdentityToken": token(key="ec", claims={"exp": 2**33})}, "Ok"),
        ({"WebIdentityToken": token(key="ec", key_id="rsa")}, "InvalidIdentityToken"),
        (
            {"WebIdentityToken": jwt.sign(tls.new_key("ec"), "ec", {"iss": ISSUER})},
            "InvalidIdentityToken",
        ),
        ({"Policy": POLICY.ljust(2048)}, "Ok"),
        ({"Policy": POLICY.ljust(2049)}, "ValidationError"),
        ({"Policy": POLICY.ljust(2048), **arns(1)}, "ValidationError"),
        ({"Policy": '{"Statement":[],"Id":"\u0100"}'}, "ValidationError"),
        ({"Policy": "{"}, "MalformedPolicyDocument"),
        (arns(10), "Ok"),
        (arns(11), "ValidationError"),
        (arns(1, "3" * 12), "MalformedPolicyDocument"),
    ],
)
def test_parameters(sts, parameters, expected):
    assert outcome(sts, **parameters) == expected


def tags(**values):
    return {f"{AWS}tags": {"principal_tags": values}}


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ({"sub": "other"}, "AccessDenied"),
        ({"aud": "podcred"}, "InvalidIdentityToken"),
        ({"aud": ["sts.amazonaws.com", "b"]}, "InvalidIdentityToken"),
        ({"aud": ["a", "b"], "azp": "sts.amazonaws.com"}, "Ok"),
        ({"iat": None}, "InvalidIdentityToken"),
        ({"iat": 2**33}, "InvalidIdentityToken"),
        ({"exp": 2**33 + 0.5}, "InvalidIdentityToken"),
        ({"exp": 1}, "ExpiredTokenException"),
        (tags(team=["a"]), "AccessDenied"),
        (tags(team="a"), "InvalidIdentityToken"),
        (tags(team=["a"], TEAM=["b"]), "InvalidIdentityToken"),
        (tags(team=["a,b"]), "InvalidIdentityToken"),
        (tags(**{f"t{n}": ["v"] for n in range(51)}), "InvalidIdentityToken"),
        ({f"{AWS}source_identity": "me"}, "AccessDenied"),
        ({f"{AWS}source_identity": "a:b"}, "InvalidIdentityToken"),
        ({f"{AWS}roles": [ROLE]}, "Ok"),
        ({f"{AWS}roles": [ROLE + "2"]}, "InvalidIdentityToken"),
        ({f"{AWS}role_session_name": "session"}, "Ok"),
        ({f"{AWS}role_session_name": "other"}, "InvalidIdentityToken"),
    ],
)
def test_claims(sts, claims, expected):
    assert outcome(sts, claims) == expected


def test_tags_and_source_identity_reach_a_role_that_allows_them(sts):
    sts.role(ISSUER, "app", arn=ROLE, also_allow=["sts:TagSession", "sts:SetSourceIdentity"])
    claims = {
        f"{AWS}tags/principal_tags/team": "payments",
        f"{AWS}tags/transitive_tag_keys": ["team"],
        f"{AWS}source_identity": "me",
        f"{AWS}session_duration": 900,
    }

    assert assume(sts, claims)["Expiration"].timestamp() <= time.time() + 900
    call = sts.calls()[-1]
    assert (call["tags"], call["transitiveTags"]) == ({"team": "payments"}, ["team"])
    assert call["sourceIdentity"] == "me"
    large = tags(**{f"t{n}": ["v" * 256] for n in range(20)})
    assert outcome(sts, large) == "PackedPolicyTooLarge"


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ({"StringEquals": {f"{HOST}:sub": ["x", "app"]}}, True),
        ({"StringEquals": {f"{HOST}:sub": "a*"}}, False),
        ({"StringLike": {f"{HOST}:SUB": "a?p"}}, True),
        ({"StringEquals": {f"{HOST}:sub": "app", f"{HOST}:aud": "other"}}, False),
        ({"StringNotLike": {"sts:RoleSessionName": "s*"}}, False),
        ({"StringEquals": {f"{HOST}:namespace": "a"}}, False),
        ({"StringEqualsIfExists": {f"{HOST}:namespace": "a"}}, True),
        ({"ForAllValues:StringEquals": {"aws:TagKeys": "a"}}, True),
        ({"ForAnyValue:StringEquals": {"aws:TagKeys": "a"}}, False),
        ({"Null": {"sts:SourceIdentity": "true"}}, True),
        ({"Bool": {"sts:RoleAuthorizedByIdp": True}}, False),
    ],
)
def test_conditions_allow_and_deny(sts, condition, holds):
    policy = trust_policy(ROLE, ISSUER, "*")
    allow = policy["Statement"][0]
    conditional = allow | {"Condition": condition}

    sts.put_role(ROLE, policy | {"Statement": conditional})
    assert (outcome(sts) == "Ok") == holds
    sts.put_role(ROLE, policy | {"Statement": [allow, conditional | {"Effect": "Deny"}]})
    assert (outcome(sts) == "AccessDenied") == holds


def test_keys_that_sts_cannot_use(sts):
    rsa, ec = JWKS["keys"]
    for keys in ([rsa | {"key_ops": ["verify"]}], [rsa] * 101, [rsa, ec | {"kid": "rsa"}]):
        sts.provider(ISSUER, jwks={"keys": keys})
        assert outcome(sts) == "InvalidIdentityToken"


def test_discovery_follows_a_rotation(sts, keep, authority):
    site = keep(Documents(authority.issue()))
    site.publish_issuer(ISSUER, {"keys": []})
    sts.provider(ISSUER, at=f"{site.url}/id")
    assert outcome(sts) == "IDPCommunicationError"

    sts.provider(ISSUER, at=f"{site.url}/id", ca=authority.ca)
    assert outcome(sts) == "InvalidIdentityToken"
    site.publish_issuer(ISSUER, JWKS)
    assert outcome(sts) == "Ok"


def test_iam_shows_a_role_to_its_own_account_only(sts):
    def iam(account):
        user = sts.user(account)
        keys = {
            "AccessKeyId": user["AWS_ACCESS_KEY_ID"],
            "SecretAccessKey": user["AWS_SECRET_ACCESS_KEY"],
        }
        return aws_client("iam", sts.url, keys)

    role = iam(ACCOUNT).get_role(RoleName="api")["Role"]
    assert (role["Arn"], role["MaxSessionDuration"]) == (ROLE, 7200)
    assert role["AssumeRolePolicyDocument"] == trust_policy(ROLE, ISSUER, "app")
    assert error_of(iam("3" * 12).get_role, RoleName="api") == "NoSuchEntity"


def test_a_trust_policy_past_the_quota_is_refused(sts):
    with pytest.raises(AssertionError, match="ACLSizePerRole"):
        sts.role(ISSUER, "s" * 2048, arn=ROLE)


def test_faults(sts):
    sts.fault("throttle", times=1)
    assert [outcome(sts), outcome(sts)] == ["Throttling", "Ok"]
    sts.fault("error", roleArn=ROLE + "2")
    assert [outcome(sts), send(sts, RoleArn=ROLE + "2").status] == ["Ok", 500]
    sts.fault("rubbish", body=json.dumps({}))
    assert send(sts).text == "{}"
    sts.fault("cut")
    with pytest.raises(http.client.RemoteDisconnected):
        send(sts)
    for fault in ({"kind": "hang"}, {"kind": "latency", "seconds": 60}):
        sts.set_faults([fault])
        with pytest.raises(TimeoutError):
            send(sts, timeout=0.3)
