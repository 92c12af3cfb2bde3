{{- if or (not .Values.configMap) .Values.extraCA.pem -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "podcred-broker.metadata" (list .) | nindent 2 }}
# One object, so that a member and its keys reach a replica at the same moment.
data:
  {{- $data := dict }}
  {{- if not .Values.configMap }}
  {{- $_ := set $data "broker.yaml" (include "podcred-broker.file" .) }}
  {{- end }}
  {{- range $member, $keys := .Values.jwks }}
  {{- $_ := set $data (print $member ".json") (kindIs "string" $keys | ternary $keys (toJson $keys)) }}
  {{- end }}
  {{- with .Values.extraCA.pem }}
  {{- $_ := set $data "extra-ca.crt" . }}
  {{- end }}
  {{- toYaml $data | nindent 2 }}
{{- end }}
