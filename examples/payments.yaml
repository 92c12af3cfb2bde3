# A service account, the role that it asks for, and a workload that knows nothing of either.
# `podcred demo` runs on this file.
apiVersion: v1
kind: Namespace
metadata:
  name: payments
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: api
  namespace: payments
---
apiVersion: podcred.dev/v1alpha1
kind: IamRoleAssociation
metadata:
  name: api # the service account's name
  namespace: payments
spec:
  roleArn: arn:aws:iam::222222222222:role/team/payments-api
  duration: 12h # the role's MaxSessionDuration must allow it
  region: eu-west-1
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
  namespace: payments
spec:
  selector:
    matchLabels: {app: api}
  template:
    metadata:
      labels: {app: api}
    spec:
      serviceAccountName: api
      containers:
        - name: app
          image: amazon/aws-cli
          command: [sh, -c, aws sts get-caller-identity && sleep infinity]
