"""The audit log, metrics and shutdown of a running credserver."""

import resource
from concurrent.futures import ThreadPoolExecutor

from support import jwt
from support.wait import eventually


def test_the_lines_join_with_sts_and_hold_no_secret(namespace, workload, credserver, sandbox):
    api = workload()
    credential = credserver.credential(api.token)

    [call] = sandbox.calls()
    [issued], [served] = credserver.audit(event="issued"), credserver.audit(event="served")
    expected = {
        "v": 1,
        "component": "credserver",
        "cluster": "test",
        "node": namespace.node,
        "namespace": namespace.name,
        "serviceAccount": "api",
        "pod": "api",
        "podUid": api.pod.uid,
        "tokenId": jwt.claims(api.token)["jti"],
        "roleArn": api.role,
        "sessionName": call["sessionName"],
        "accessKeyId": call["accessKeyId"],
        "expiration": credential["Expiration"],
        "via": "direct",
    }
    for line in (issued, served):
        assert {field: line.get(field) for field in expected} == expected
    assert (issued["stsRequestId"], served["clientIp"]) == (call["requestId"], "127.0.0.1")

    credserver.fetch(api.token[:-4])
    metrics = credserver.admin("/metrics").expect(200).text
    assert 'result="InvalidToken"' in metrics
    assert all(line.startswith(("#", "podcred_")) for line in metrics.splitlines())
    credserver.stop()
    output = credserver.stdout + credserver.stderr + metrics
    for secret in (credential["SecretAccessKey"], credential["Token"], api.token[-40:-4]):
        assert secret not in output


def test_every_fetch_is_counted_by_the_end(namespace, workload, credserver):
    api = workload()
    stray = namespace.pod("stray").token()
    for token in [api.token] * 7 + [stray] * 5 + ["rubbish"] * 3:
        credserver.fetch(token)

    assert credserver.stop() == 0

    def total(**fields):
        return sum(line.get("count", 1) for line in credserver.audit(**fields))

    lines = credserver.audit()
    assert [line["seq"] for line in lines] == list(range(1, len(lines) + 1))
    assert (lines[0]["event"], lines[-1]["event"]) == ("started", "stopped")
    assert total(event="served") == 7
    assert total(event="denied", code="NoAssociation", pod="stray") == 5
    assert total(event="denied", code="InvalidToken", pod=None) == 3


def test_no_new_credential_goes_out_while_the_log_cannot_be_written(
    workload, start_credserver, tmp_path
):
    known, new = workload("known"), workload("new")
    log = tmp_path / "audit.log"
    # With SIGXFSZ ignored, a limit on file size fails a write as a full disk does.
    wrapper = ["env", "--ignore-signal=XFSZ"]
    credserver = start_credserver("--audit-log", log, wrapper=wrapper)
    credential = credserver.credential(known.token)
    unlimited = resource.prlimit(credserver.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(credserver.pid, resource.RLIMIT_FSIZE, (log.stat().st_size, unlimited[1]))

    answer = credserver.fetch(new.token)
    assert (answer.status, answer.code) == (503, "AuditUnavailable")
    assert credserver.credential(known.token) == credential

    resource.prlimit(credserver.pid, resource.RLIMIT_FSIZE, unlimited)
    answer = eventually(
        lambda: credserver.fetch(new.token), lambda a: a.status == 200, interval=0.2
    )
    assert len(credserver.audit(log, event="served", accessKeyId=answer.json["AccessKeyId"])) == 1


def test_a_shutdown_finishes_the_fetch_in_flight(workload, credserver, sandbox):
    api = workload()
    sandbox.fault("latency", seconds=1)

    with ThreadPoolExecutor() as pool:
        fetch = pool.submit(credserver.credential, api.token)
        eventually(sandbox.count)
        assert credserver.stop() == 0

    *_, served, stopped = credserver.audit()
    assert (served["event"], served["accessKeyId"]) == ("served", fetch.result()["AccessKeyId"])
    assert stopped["event"] == "stopped"
