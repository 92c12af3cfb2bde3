"""What a sidecar costs its pod: memory, and the time from its start to its first answer."""

import statistics
import time
from pathlib import Path

from measure import report, workspace
from node import Node
from support import net
from support.process import Process
from support.sandbox import Sandbox
from support.tls import Authority
from support.tools import binary


def peers(pid: int) -> set[int]:
    """The remote ports of the process's TCP sockets."""
    # Not readlink, which fails for a connection that has just closed.
    own = {link.resolve().name for link in Path(f"/proc/{pid}/fd").iterdir()}
    rows = (row.split() for row in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return {int(row[2].split(":")[1], 16) for row in rows if f"socket:[{row[9]}]" in own}


def main() -> None:
    with workspace() as (folder, stack):
        node = Node(folder, stack)
        # Over TLS, so that the system's roots and a handshake are in the figures.
        authority = Authority(folder / "tls")
        sts = stack.enter_context(Sandbox(folder, authority.issue()))
        sts.provider(node.cluster.issuer, jwks=node.cluster.jwks())
        role = sts.role(node.cluster.issuer, node.namespace.subject("account-0"))
        (folder / "token").write_text(node.tokens("pod", 1)[0])
        api_port = int(node.cluster.url.rpartition(":")[2])

        starts, private, resident, to_api = [], [], [], 0
        for attempt in range(9):
            address, secret = net.free_address(), folder / f"secret-{attempt}"
            flags = {
                "listen": address,
                "token-file": folder / "token",
                "auth-token-file": secret,
                "role-arn": role,
                "sts-endpoint": sts.tls_url,
                "extra-ca": authority.ca,
            }
            command = [str(binary()), "sidecar", *(f"--{k}={v}" for k, v in flags.items())]
            began = time.perf_counter()
            with Process("sidecar", command, folder) as sidecar:
                while not secret.exists():
                    assert sidecar.alive, sidecar.stderr
                    time.sleep(0.001)
                url, proof = f"http://{address}/v1/credentials", secret.read_text()
                for fetch in range(200):
                    net.request("GET", url, headers={"Authorization": proof}).expect(200)
                    if fetch == 0:
                        starts.append((time.perf_counter() - began) * 1000)
                private.append(sidecar.memory_kib() / 1024)
                resident.append(sidecar.memory_kib("VmRSS") / 1024)
                to_api += api_port in peers(sidecar.pid)

        what = "sidecar, from its start to credentials, with the sandbox's time"
        report(what, statistics.median(starts), "ms", at_most=100)
        report("sidecar's private memory", max(private), "MiB", at_most=4)
        report("sidecar's resident memory", max(resident), "MiB")
        report("sidecars with a connection to the API server", to_api, "", at_most=0)


if __name__ == "__main__":
    main()
