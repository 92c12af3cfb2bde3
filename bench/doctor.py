"""`podcred doctor` on 10,000 pods: its requests, CPU and memory, beside kubectl listing them."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import report, workspace
from node import each
from support.cluster import Cluster, manifest
from support.namespace import Namespace
from support.process import metric
from support.tools import binary, environment, need, podcred

PODS = 10_000
ACCOUNTS = 100
MISSED_ONE_IN = 10
ROLE = "arn:aws:iam::222222222222:role/{namespace}_{serviceAccount}"


@dataclass
class Cost:
    output: Any
    cpu_seconds: float
    peak_mib: float


def cost(cluster: Cluster, folder: Path, *command: str | Path) -> Cost:
    output, peak = folder / "output.json", folder / "peak"
    env = environment({"KUBECONFIG": str(cluster.kubeconfig)})
    with output.open("w") as file:
        # A child's own ru_maxrss would start from this process's size.
        timed = [need("time"), "-q", "-f", "%M", "-o", peak, *command]
        usage = os.wait4(subprocess.Popen(timed, stdout=file, env=env).pid, 0)[2]
    cpu = usage.ru_utime + usage.ru_stime
    return Cost(json.loads(output.read_text()), cpu, int(peak.read_text()) / 1024)


def requests(cluster: Cluster) -> float:
    """Reads of the kinds that grow with a cluster, by the API server's own count."""
    text = cluster.request("GET", "/metrics").text
    kinds = ["pods", "serviceaccounts", "iamroleassociations", "events", "nodes"]
    return sum(
        metric(text, "apiserver_request_total", resource=kind, verb=verb)
        for kind in kinds
        for verb in ("GET", "LIST")
    )


def main() -> None:
    with workspace() as (folder, stack):
        cluster = stack.enter_context(Cluster(folder / "cluster"))
        namespace = Namespace(cluster)
        spec = {"namespaces": [namespace.name], "serviceAccounts": ["*"], "roleArn": ROLE}
        association = cluster.create(manifest("ClusterIamRoleAssociation", "all", spec=spec))
        each(namespace.service_account, (f"app-{n}" for n in range(ACCOUNTS)))
        missed = namespace.pod_manifest("pod")
        both = {"apiVersion": "v1", "kind": "List", "items": [missed, association]}
        printed = podcred("inject", "-f", "-", "-o", "json", stdin=json.dumps(both)).stdout
        injected = json.loads(printed)["items"][0]

        def create(number: int) -> None:
            pod = injected if number % MISSED_ONE_IN else missed
            metadata = pod["metadata"] | {"name": f"pod-{number}"}
            spec = pod["spec"] | {"serviceAccountName": f"app-{number % ACCOUNTS}"}
            cluster.create(pod | {"metadata": metadata, "spec": spec})

        made = 0
        for total in (100, PODS):
            each(create, range(made, total))
            made, before = total, requests(cluster)
            doctor = cost(cluster, folder, binary(), "doctor", "-o", "json")
            what = f"requests with {total:,} pods"
            report(what, requests(cluster) - before, "", at_most=total // 500 + 6)
            [finding] = [f for f in doctor.output["findings"] if f.get("cause") == "missed"]
            assert len(finding["objects"]) == total // MISSED_ONE_IN

        kubectl = cost(cluster, folder, need("kubectl"), "get", "pods", "-A", "-o", "json")
        assert len(kubectl.output["items"]) == PODS
        name = "kubectl get pods -A -o json"
        report("CPU", doctor.cpu_seconds, "s", baseline=(name, kubectl.cpu_seconds))
        report("peak memory", doctor.peak_mib, "MiB", baseline=(name, kubectl.peak_mib))


if __name__ == "__main__":
    main()
