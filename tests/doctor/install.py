"""A working install: the chart's objects in a real API server, and its servers as processes.

There is no kubelet, so the credserver's pod is only an object, whose status is written here.
"""

import base64
import json
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

from support.cluster import Cluster, Object, manifest
from support.namespace import Namespace
from support.sandbox import Sandbox
from support.servers import CLUSTER_NAME, REGION, Credserver, Webhook
from support.stand_ins import Documents, Proxy
from support.tls import Authority
from support.tools import ROOT, need, podcred, run
from support.wait import eventually

HOME = "podcred-system"
REGISTRATION = "MutatingWebhookConfiguration"


def encoded(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()


class Install:
    """Leaves what it starts in `stack`."""

    def __init__(self, cluster: Cluster, folder: Path, stack: ExitStack) -> None:
        keep = stack.enter_context
        self.cluster = cluster
        self.home = keep(Namespace(cluster, name=HOME))
        self.node = self.home.node
        self.sandbox = keep(Sandbox(folder))
        self.sandbox.provider(cluster.issuer, jwks=cluster.jwks())
        flags = ["--default-region", REGION, "--sidecar-image", "podcred:test"]
        flags += ["--broker-url", "https://broker.podcred.test"]
        self.webhook = keep(Webhook(self.home, flags, folder, register=False))
        reread = ["--reread-interval", "1"]
        self.credserver = keep(Credserver(self.home, self.sandbox.url, reread, folder))

        host = cluster.issuer.split("/")[2]
        self.authority = Authority(folder / "issuer")
        self.documents = keep(Documents(self.authority.issue(host)))
        self.documents.publish_issuer(cluster.issuer, cluster.jwks())
        self.proxy = keep(Proxy({f"{host}:443": self.documents.address}))
        self._apply_chart()
        self.await_injection()

    def _apply_chart(self) -> None:
        values = f"clusterName={CLUSTER_NAME},region={REGION},image.repository=podcred"
        chart = ROOT / "charts/podcred"
        rendered = run(need("helm"), "template", "podcred", chart, "-n", HOME, "--set", values)
        objects = {item["kind"]: item for item in yaml.safe_load_all(rendered.stdout) if item}
        for entry in objects[REGISTRATION]["webhooks"]:
            bundle = encoded(self.webhook.authority.ca)
            entry["clientConfig"] = {"url": self.webhook.url, "caBundle": bundle}
        objects["Secret"]["data"] = {"tls.crt": encoded(self.webhook.certificate.cert)}
        for kind in ("ConfigMap", "Secret", "Deployment", "DaemonSet", REGISTRATION):
            self.cluster.apply(objects[kind])
        labels = objects["DaemonSet"]["spec"]["template"]["metadata"]["labels"]
        self.home.pod("podcred-credserver-x", labels=labels)
        ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        self.home.patch("Pod", "podcred-credserver-x/status", ready)

    def await_injection(self) -> None:
        """The API server takes a moment to act on a changed registration."""
        probe = self.home.pod_manifest("probe", labels={"podcred.dev/inject": "always"})
        eventually(
            lambda: self.cluster.try_create(probe, dry_run=True).text,
            lambda text: "podcred.dev/injected" in text,
        )

    @contextmanager
    def changed(self, kind: str, name: str, change: Object | None) -> Iterator[None]:
        """Patches one of the install's objects, or with None deletes it, for a while."""
        before = self.home.get(kind, name)
        if change is None:
            self.home.delete(kind, name)
        else:
            self.home.patch(kind, f"{name}/status" if "status" in change else name, change)
        try:
            yield
        finally:
            self.home.delete(kind, name)
            eventually(lambda: self.home.get(kind, name) is None)
            metadata = before["metadata"]
            fresh = manifest(kind, name, metadata.get("namespace"), labels=metadata.get("labels"))
            self.cluster.create({**before, "metadata": fresh["metadata"]})
            if kind == "Pod":
                self.home.patch(kind, f"{name}/status", {"status": before["status"]})
            if kind == REGISTRATION:
                self.await_injection()

    def podcred(self, *args: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
        """With the cluster, and with a proxy that leads to the issuer's documents alone."""
        env = {"KUBECONFIG": str(self.cluster.kubeconfig), "HTTPS_PROXY": self.proxy.url}
        return podcred(*args, env=env | options.pop("env", {}), **options)

    def doctor(self, *args: str | Path, **options: Any) -> Any:
        flags = ("-o", "json", "--extra-ca", self.authority.ca)
        done = self.podcred("doctor", *args, *flags, expect=None, **options)
        assert done.stdout, done.stderr
        report = json.loads(done.stdout)
        assert done.returncode == (0 if report["healthy"] else 1)
        return report

    def paste(self, command: str) -> None:
        """Runs a remedy as a person would."""
        run("bash", "-c", command, env={"KUBECONFIG": str(self.cluster.kubeconfig)})


def findings(report: Any, *statuses: str) -> Any:
    """By default, those that make the exit status 1."""
    wanted = statuses or ("problem", "warning")
    return [finding for finding in report["findings"] if finding["status"] in wanted]


def causes(report: Any, *statuses: str) -> list[str]:
    return sorted(finding["cause"] for finding in findings(report, *statuses))
