"""`podcred node-setup`, each time in a network namespace of its own, with no route out."""

import json
import os

import pytest

from support.tools import binary, need, run, skip

# As in the chart's init container.
NET_ADMIN_ALONE = "setpriv --bounding-set=-all,+net_admin"


@pytest.fixture
def isolated(tmp_path):
    if os.geteuid() != 0:
        skip("network namespaces need root")
    need("ip")
    return lambda script, **options: run(
        *("unshare", "--net", "sh", "-ec", f"ip link set lo up\n{script}"),
        env={"PODCRED": str(binary()), "SETUP": f"{NET_ADMIN_ALONE} {binary()} node-setup"},
        cwd=tmp_path,
        **options,
    )


def test_it_repeats_adds_no_route_and_leaves_the_agents_link_alone(isolated, tmp_path):
    isolated("""
        ip link add pod-id-link0 up type bridge
        ip address add 169.254.170.23/32 dev pod-id-link0
        ip route add 169.254.170.23/32 dev pod-id-link0
        state() { ip -4 route; ip -6 route show fd00:ec2::23; ip -4 address show pod-id-link0; }
        state >before
        $SETUP -o json >first
        $SETUP -o json >second
        state >after
        ip -json address >links
    """)
    read = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert read["before"] == read["after"]
    assert read["first"] == read["second"]
    placement = json.loads(read["first"])
    assert placement["addresses"] == ["169.254.170.23", "fd00:ec2::23"]
    link = next(each for each in json.loads(read["links"]) if each["ifname"] == placement["link"])
    held = {each["local"]: each for each in link["addr_info"]}
    assert [held[address]["prefixlen"] for address in placement["addresses"]] == [32, 128]
    assert held["fd00:ec2::23"]["deprecated"]


def test_a_node_with_ipv6_disabled_gets_ipv4_alone(isolated):
    done = isolated("echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6; $SETUP -o json")
    assert json.loads(done.stdout)["addresses"] == ["169.254.170.23"]


def test_without_the_capability_it_names_it(isolated):
    assert (
        "NET_ADMIN" in isolated("setpriv --bounding-set=-all $PODCRED node-setup", expect=1).stderr
    )


def test_it_will_not_take_over_a_folder_that_holds_other_things(isolated, tmp_path):
    (tmp_path / "other").touch()
    mode = tmp_path.stat().st_mode
    assert "a folder of its own" in isolated("$SETUP --handover-dir .", expect=1).stderr
    assert tmp_path.stat().st_mode == mode
