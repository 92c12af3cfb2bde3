"""What a credserver that cannot start says, and what `probe` and `self-test` make of one."""

import json
import re

import pytest
import yaml

from support import net
from support.tools import podcred
from support.wait import eventually


def test_a_taken_port_ends_it_with_the_remedy(credserver, start_credserver):
    second = start_credserver(address=credserver.address, ready=False)
    assert second.child.wait(60) == 1
    assert f"cannot bind {credserver.address}" in second.stderr


@pytest.fixture
def await_unready(cluster, start_credserver, tmp_path):
    """Starts one with a changed kubeconfig, and waits until its probe gives the reason."""

    def start(reason, *, server=None, user=None):
        config = yaml.safe_load(cluster.kubeconfig.read_text())
        config["clusters"][0]["cluster"] |= server or {}
        config["users"][0]["user"] |= user or {}
        kubeconfig, socket = tmp_path / "kubeconfig", tmp_path / "probe.sock"
        kubeconfig.write_text(yaml.safe_dump(config))
        started = start_credserver(
            "--kubeconfig", kubeconfig, "--probe-socket", socket, ready=False
        )
        probe = eventually(
            lambda: podcred("probe", "--socket", socket, expect=None),
            lambda done: re.search(reason, done.stdout),
        )
        assert probe.returncode == 1 and not started.ready
        assert re.search(reason, started.stderr)
        assert podcred("probe", "--socket", socket, "--live").stdout == "ok\n"

    return start


def test_an_unreachable_api_server_keeps_it_unready(await_unready):
    await_unready("pods: .*API server", server={"server": f"https://{net.free_address()}"})


def test_keys_that_it_may_not_read_keep_it_unready(await_unready):
    await_unready("keys: .*forbidden", user={"as": "a-user-with-no-rights"})


def test_a_probe_with_no_server_fails(tmp_path):
    assert "no server answers" in podcred("probe", "--socket", tmp_path / "none", expect=1).stderr


@pytest.fixture
def self_test(tmp_path):
    def check(url, token, *flags, expect):
        (tmp_path / "token").write_text(token)
        env = {
            "PODCRED_INJECTED": "node",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": url,
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(tmp_path / "token"),
        }
        return podcred("self-test", "--wait=0", *flags, env=env, expect=expect).stdout

    return check


def test_self_test_shows_the_key_but_no_secret(self_test, credserver, workload):
    api = workload()
    printed = self_test(credserver.url, api.token, "--require-credentials", expect=0)
    credential = credserver.credential(api.token)
    assert credential["AccessKeyId"] in printed
    assert credential["SecretAccessKey"] not in printed and credential["Token"] not in printed


def test_self_test_names_the_step_that_failed(self_test, credserver, namespace):
    token = namespace.pod("no-role").token()
    assert "verified this pod" in self_test(credserver.url, token, expect=0)
    assert "NoAssociation" in self_test(credserver.url, token, "--require-credentials", expect=1)
    assert "InvalidToken" in self_test(credserver.url, "a.b.c", expect=1)
    assert "network policies" in self_test(f"http://{net.free_address()}/", token, expect=1)
    assert "not podcred's" in self_test(f"http://{credserver.admin_address}/", token, expect=1)
    report = json.loads(podcred("self-test", "-o", "json", expect=1).stdout)
    assert report["passed"] == [] and "did not inject" in report["failure"]
