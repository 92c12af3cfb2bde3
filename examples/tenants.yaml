# One association for every team: service account `api` of namespace `team-a` asks for the
# role `team-a_api`. Try `podcred explain team-a/api -f examples/tenants.yaml`.
apiVersion: podcred.dev/v1alpha1
kind: ClusterIamRoleAssociation
metadata:
  name: tenants
spec:
  namespaces: ["team-*"]
  serviceAccounts: ["*"]
  roleArn: arn:aws:iam::222222222222:role/{namespace}_{serviceAccount}
---
# The allow-list catches a team's own association that names another team's role.
apiVersion: v1
kind: Namespace
metadata:
  name: team-a
  annotations:
    podcred.dev/allowed-roles: arn:aws:iam::222222222222:role/team-a_*
