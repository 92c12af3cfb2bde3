"""Certificates from files and from a Secret, changed while the API server keeps calling."""

import base64
import ssl

from support import net
from support.cluster import manifest
from support.namespace import SCOPE_LABEL
from support.process import Server
from support.wait import eventually

CONFIGURATION = "MutatingWebhookConfiguration"


def served_certificate(server):
    host, port = server.address.split(":")
    return ssl.get_server_certificate((host, int(port)))


def test_files_are_reloaded(namespace, webhook):
    renewed = webhook.authority.issue()
    renewed.key.replace(webhook.certificate.key)
    expected = renewed.cert.read_text()
    renewed.cert.replace(webhook.certificate.cert)

    def admit_and_look():
        namespace.cluster.create(namespace.pod_manifest("pod"), dry_run=True)
        return served_certificate(webhook)

    eventually(admit_and_look, lambda served: served == expected)


class Replicas:
    """Two webhooks that share a Secret. Each has an entry that fails closed, so every pod
    that is created proves that the API server trusts both.
    """

    def __init__(self, namespace, folder, keep, lifetime):
        self.namespace = namespace
        addresses = [net.free_address(), net.free_address()]
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
        entries = [
            {
                "name": f"replica-{number}.podcred.dev",
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "timeoutSeconds": 30,
                "namespaceSelector": {"matchLabels": {SCOPE_LABEL: namespace.scope}},
                "clientConfig": {"url": f"https://{address}/mutate"},
                "rules": [{**rule, "operations": ["CREATE"]}],
            }
            for number, address in enumerate(addresses)
        ]
        namespace.apply(manifest(CONFIGURATION, namespace.name, webhooks=entries))
        flags = [
            f"--kubeconfig={namespace.cluster.kubeconfig}",
            f"--namespace={namespace.name}",
            f"--webhook-configuration={namespace.name}",
            f"--tls-lifetime={lifetime}",
            *("--cluster-name=test", "--tls-secret=tls", "--no-reconcile"),
        ]
        self.servers = [
            keep(Server("webhook", flags, folder, ready=False, address=each)) for each in addresses
        ]
        for server in self.servers:
            server.await_ready()
        eventually(lambda: self.admit().status == 201 and all(self.admissions()))

    def admit(self):
        return self.namespace.cluster.try_create(self.namespace.pod_manifest("pod"), dry_run=True)

    def admissions(self):
        return [server.metric("podcred_webhook_admissions_total") for server in self.servers]

    def secret(self, key):
        data = (self.namespace.get("Secret", "tls") or {}).get("data", {})
        return base64.b64decode(data.get(key, "")).decode()

    def bundle(self):
        entry = self.namespace.get(CONFIGURATION, self.namespace.name)["webhooks"][0]
        return base64.b64decode(entry["clientConfig"].get("caBundle", "")).decode()


def test_a_renewal_of_the_authority_fails_no_admission(namespace, tmp_path, keep):
    replicas = Replicas(namespace, tmp_path, keep, "36s")
    first_authority, first = replicas.secret("ca.crt"), replicas.secret("tls.crt")

    def admit_and_look():
        replicas.admit().expect(201)
        # A new connection, since the API server keeps its own open.
        served = [served_certificate(server) for server in replicas.servers]
        (tmp_path / "bundle.pem").write_text(replicas.bundle())
        for server in replicas.servers:
            net.request("GET", f"https://{server.address}/", ca=tmp_path / "bundle.pem").expect(404)
        return served

    served = eventually(admit_and_look, lambda served: first not in served, interval=0.1)
    assert served == [replicas.secret("tls.crt")] * 2
    assert replicas.secret("ca.crt") != first_authority
    assert "PRIVATE KEY" not in "".join(server.stderr for server in replicas.servers)
    replicas.admit().expect(201)


def test_a_lost_bundle_and_a_lost_secret_are_put_back(namespace, tmp_path, keep):
    namespace.apply(manifest("Secret", "tls"))
    replicas = Replicas(namespace, tmp_path, keep, "8760h")
    certificate, bundle = replicas.secret("tls.crt"), replicas.bundle()
    assert replicas.servers[0].metric("podcred_webhook_certificate_expiry_timestamp_seconds") > 0

    namespace.delete("Secret", "tls")
    entries = namespace.get(CONFIGURATION, namespace.name)["webhooks"]
    for entry in entries:
        del entry["clientConfig"]["caBundle"]
    namespace.patch(CONFIGURATION, namespace.name, {"webhooks": entries})

    assert eventually(replicas.bundle) == bundle
    assert replicas.secret("tls.crt") == certificate
    eventually(lambda: replicas.admit().status == 201)
