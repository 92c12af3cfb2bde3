"""Metadata that a tenant can store, and that a client's full types cannot parse."""

import pytest

from support.wait import eventually


def nested(depth):
    return {"f:a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    "odd",
    [{"time": "9999-12-31T23:59:59Z"}, {"fieldsV1": {"f:odd": nested(200)}}],
    ids=["the year 9999", "deep nesting"],
)
def test_it_stops_no_start_and_hides_no_change(
    namespace, workload, start_credserver, start_webhook, odd
):
    api, other = workload("api"), workload("other")
    entry = {
        "manager": "odd",
        "operation": "Update",
        "fieldsType": "FieldsV1",
        "fieldsV1": {"f:metadata": {"f:labels": {"f:odd": {}}}},
        **odd,
    }
    for kind, name in [("ServiceAccount", "api"), ("IamRoleAssociation", "api"), ("Pod", "other")]:
        fields = [{**entry, "apiVersion": namespace.get(kind, name)["apiVersion"]}]
        stored = namespace.patch(kind, name, {"metadata": {"managedFields": fields}})
        assert odd.items() <= stored["metadata"]["managedFields"][0].items()

    start_webhook()
    credserver = start_credserver("--reread-interval=1")
    assert [credserver.fetch(each.token).code for each in (api, other)] == ["Ok", "Ok"]
    other.pod.delete()
    eventually(lambda: credserver.fetch(other.token).code == "PodNotFound")
    namespace.delete("IamRoleAssociation", "api")
    eventually(lambda: credserver.fetch(api.token).code == "NoAssociation")
    namespace.delete("ServiceAccount", "api")
