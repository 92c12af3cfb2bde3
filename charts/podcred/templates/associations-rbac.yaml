{{- if .Values.rbac.aggregate }}
{{- $prefix := "rbac.authorization.k8s.io/aggregate-to-" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podcred-view
  labels:
    {{- include "podcred.labels" (list . "associations" (dict (print $prefix "view") "true" (print $prefix "edit") "true" (print $prefix "admin") "true")) | nindent 4 }}
rules:
  - apiGroups: [podcred.dev]
    resources: [iamroleassociations]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podcred-edit
  labels:
    {{- include "podcred.labels" (list . "associations" (dict (print $prefix "edit") "true" (print $prefix "admin") "true")) | nindent 4 }}
rules:
  - apiGroups: [podcred.dev]
    resources: [iamroleassociations]
    verbs: [create, update, patch, delete, deletecollection]
{{- end }}
