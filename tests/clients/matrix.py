"""The clients, and how to talk to one.

Each program in programs/ uses its SDK's default chain. For each line of input it makes one
signed call to the sandbox, and prints one line: the caller's ARN, or `error:` and what the SDK
said. It lives on between calls, as an application would.
"""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from support import net
from support.namespace import Pod
from support.process import Process
from support.tools import ROOT, TOOLS, Environment, binary, environment, need, podcred

PROGRAMS = Path(__file__).with_name("programs")
URL_VARIABLE = "AWS_CONTAINER_CREDENTIALS_FULL_URI"

# What must be installed, and the command.
CURRENT: dict[str, tuple[str, list[str | Path]]] = {
    "cli": ("aws", [PROGRAMS / "cli"]),
    "boto3": ("pytest", [sys.executable, PROGRAMS / "python_sdk.py"]),
    "awscrt": ("aws", [TOOLS / "aws/bin/python", PROGRAMS / "crt.py"]),
    "js-v2": ("node", ["node", PROGRAMS / "javascript.js", "v2"]),
    "js-v3": ("node", ["node", PROGRAMS / "javascript.js", "v3"]),
    "go-v2": ("rclone", [sys.executable, PROGRAMS / "go_v2.py"]),
    "rust": ("rust-clients", ["rust-clients"]),
    "object_store": ("rust-clients", ["rust-clients", "object_store"]),
}
OLD: dict[str, tuple[str, list[str | Path]]] = {
    "old-go": ("old-go-client", ["old-go-client"]),
    "old-ruby": ("ruby", ["ruby", PROGRAMS / "old.rb"]),
}


class Client:
    def __init__(self, name: str, env: Environment) -> None:
        tool, command = (CURRENT | OLD)[name]
        need(tool)
        libraries = {
            "NODE_PATH": str(TOOLS / "sdks/lib/node_modules"),
            "PYTHONPATH": str(ROOT / "tests"),
        }
        self._child = subprocess.Popen(
            command,
            env=environment({**libraries, **env}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def who_am_i(self) -> str:
        assert self._child.stdin and self._child.stdout
        print(file=self._child.stdin, flush=True)
        return str(self._child.stdout.readline().strip())

    def close(self) -> None:
        try:
            self._child.communicate(timeout=30)
        finally:
            self._child.kill()


@contextlib.contextmanager
def sidecar_of(pod: Pod, root: Path) -> Iterator[dict[str, str]]:
    """Runs the injected sidecar as the kubelet would, with its volumes under `root`.

    This machine's loopback is not the pod's own, so the port moves. Gives the new URL's variable.
    """
    container = pod.manifest["spec"]["initContainers"][0]
    url = pod.variables()[URL_VARIABLE]
    injected, free = urlsplit(url).netloc, net.free_address()
    args = [pod.relocate(arg, root, container["name"]) for arg in container["args"]]
    args = [f"--listen={free}" if arg == f"--listen={injected}" else arg for arg in args]
    probe = container["startupProbe"]["exec"]["command"][1:]
    probe = [pod.relocate(arg, root, container["name"]) for arg in probe]
    with Process("sidecar", [binary(), *container["command"][1:], *args], root) as sidecar:
        sidecar.await_condition(lambda: podcred(*probe, expect=None).returncode == 0)
        yield {URL_VARIABLE: url.replace(injected, free)}
