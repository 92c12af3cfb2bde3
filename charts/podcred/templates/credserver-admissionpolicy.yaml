{{- if .Values.hostPortPolicy.enabled -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: podcred-host-port
  labels:
    {{- include "podcred.labels" (list . "credserver") | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  variables:
    - name: containers
      expression: "object.spec.containers + (has(object.spec.initContainers) ? object.spec.initContainers : [])"
  validations:
    - expression: >-
        variables.containers.all(c, !has(c.ports) || c.ports.all(p,
        !has(p.hostPort) || p.hostPort != {{ .Values.credserver.port }} || p.protocol != 'TCP'))
      reason: Forbidden
      message: >-
        hostPort {{ .Values.credserver.port }} would receive the tokens that pods send to podcred; choose another port
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: podcred-host-port
  labels:
    {{- include "podcred.labels" (list . "credserver") | nindent 4 }}
spec:
  policyName: podcred-host-port
  validationActions: [Deny]
{{- end }}
