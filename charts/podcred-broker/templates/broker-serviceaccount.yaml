apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "podcred-broker.metadata" (list .) | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
# The broker never calls the API server.
automountServiceAccountToken: false
