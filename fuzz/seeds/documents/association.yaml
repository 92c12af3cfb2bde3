---
apiVersion: podcred.dev/v1alpha1
kind: ClusterIamRoleAssociation
metadata: &name {name: tenants}
spec:
  <<: {priority: 0}
  namespaces: ["team-*"]
  serviceAccounts: ['*']
  roleArn: arn:aws:iam::222222222222:role/{namespace}_{serviceAccount}
  duration: 3600
  sessionPolicy: |
    {"Statement": []}
---
*name
