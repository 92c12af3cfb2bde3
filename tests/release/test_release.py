"""The release script, on the test build, and the workflow."""

import os
import platform
import re
import sys

import yaml

from support.tools import ROOT, binary, need, podcred, run

SCRIPT = ROOT / "scripts/release.py"
# cargo finds its toolchain and the crates' sources through these.
CARGO = {k: v for k, v in os.environ.items() if k.startswith(("CARGO_HOME", "RUSTUP_", "HOME"))}


def release(*flags, expect=0):
    need("helm")
    return run(sys.executable, SCRIPT, *flags, env=CARGO, expect=expect, timeout=500)


def test_a_release_holds_the_binary_both_charts_and_their_checksums(tmp_path):
    version = podcred("--version").stdout.split()[1]
    name, out = f"podcred-{version}-linux-{platform.machine()}", tmp_path / "out"
    run("strip", "-o", tmp_path / "podcred", binary())
    release("--binary", tmp_path / "podcred", "--out", out)

    assert run("sha256sum", "--check", "SHA256SUMS", cwd=out).stdout.splitlines() == [
        f"{name}.tar.gz: OK",
        f"podcred-{version}.tgz: OK",
        f"podcred-broker-{version}.tgz: OK",
    ]
    run("tar", "-xzf", out / f"{name}.tar.gz", cwd=tmp_path)
    assert re.search(r"ASIA\w{16}", run(tmp_path / name / "podcred", "demo", cwd=tmp_path).stdout)
    assert (tmp_path / name / "docs/fleet.md").exists()
    assert "aws-lc-sys" in (tmp_path / name / "THIRD-PARTY-LICENSES").read_text()
    shown = run("helm", "show", "chart", out / f"podcred-broker-{version}.tgz").stdout
    assert yaml.safe_load(shown)["appVersion"] == version


def test_a_binary_whose_demo_fails_leaves_no_release(tmp_path):
    broken = tmp_path / "podcred"
    broken.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo {podcred("--version").stdout}')
    broken.chmod(0o755)
    assert (
        "'demo')' returned"
        in release("--binary", broken, "--out", tmp_path / "out", expect=1).stderr
    )
    assert list(tmp_path.iterdir()) == [broken]


def test_the_workflow_is_sound_and_runs_the_tests():
    workflow = ROOT / ".github/workflows/test.yml"
    assert run(need("actionlint"), workflow).stdout == ""
    steps = yaml.safe_load(workflow.read_text())["jobs"]["test"]["steps"]
    assert steps[-1]["run"].endswith(" tests/run")
