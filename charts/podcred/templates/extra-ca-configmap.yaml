{{- if .Values.extraCA.pem -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "podcred.metadata" (list . "extra-ca" "podcred-extra-ca") | nindent 2 }}
data:
  ca.crt: {{ quote .Values.extraCA.pem }}
{{- end }}
