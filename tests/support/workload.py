"""The usual case in one step: a service account, a role that trusts it, an association, a pod."""

from dataclasses import dataclass, field

from .namespace import Namespace, Pod
from .sandbox import Sandbox


@dataclass
class Workload:
    role: str
    pod: Pod
    token: str = field(repr=False)


def deploy(namespace: Namespace, sandbox: Sandbox, name: str = "api", **spec: object) -> Workload:
    """The service account, association and pod all get `name`. Keywords go in the association."""
    cluster = namespace.cluster
    sandbox.provider(cluster.issuer, jwks=cluster.jwks())
    role = sandbox.role(cluster.issuer, namespace.subject(name))
    namespace.service_account(name)
    namespace.association(name, role, **spec)
    pod = namespace.pod(name, name)
    return Workload(role, pod, pod.token())
