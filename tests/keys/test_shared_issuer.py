"""Two real API servers behind one issuer URL."""

from concurrent.futures import ThreadPoolExecutor

from support.namespace import Namespace
from support.servers import Credserver


def test_two_clusters_use_one_role_until_one_is_removed(
    cluster, new_cluster, bucket, s3_site, sandbox, tmp_path, keep
):
    blue, green = cluster, new_cluster(issuer=cluster.issuer, key="ec")
    assert blue.jwks() != green.jwks()

    def add(name, member):
        return s3_site.run("add", name, "--kubeconfig", member.kubeconfig).stderr

    with ThreadPoolExecutor() as pool:
        warnings = list(pool.map(add, ["blue", "green"], [blue, green]))
    assert all("cannot tell the clusters" in warning for warning in warnings)
    assert s3_site.owners() == ["cluster:blue", "cluster:green"]

    on_blue = keep(Namespace(blue))
    on_green = keep(Namespace(green, name=on_blue.name))
    sandbox.provider(cluster.issuer, at=bucket.url)
    role = sandbox.role(cluster.issuer, on_blue.subject("default"))
    credservers = {}
    for namespace in (on_blue, on_green):
        namespace.association("default", role)
        credservers[namespace] = keep(Credserver(namespace, sandbox.url, [], tmp_path))

    def fetch(namespace, pod):
        return credservers[namespace].fetch(namespace.pod(pod).token())

    for namespace in (on_blue, on_green):
        identity = sandbox.identity(fetch(namespace, "before").expect(200).json)
        assert f"assumed-role/{role.rpartition('/')[2]}/" in identity["Arn"]

    s3_site.run("remove", "blue")
    # Stands for the time after which STS reads the keys again.
    sandbox.provider(cluster.issuer, at=bucket.url)
    refused = fetch(on_blue, "after")
    assert refused.status != 200
    assert "InvalidIdentityToken" in refused.json["message"]
    assert fetch(on_green, "after").code == "Ok"


def test_a_cluster_with_another_issuer_is_refused(cluster, folder_site):
    flags = ["add", "blue", "--kubeconfig", cluster.kubeconfig]
    refused = folder_site.run(*flags, "--issuer", "https://id.podcred.test", expect=1)
    assert "--service-account-issuer" in refused.stderr
    folder_site.add("green")
    assert f"not {cluster.issuer}" in folder_site.run(*flags, expect=1).stderr
