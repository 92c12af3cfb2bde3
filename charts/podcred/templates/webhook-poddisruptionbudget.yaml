{{- if .Values.webhook.podDisruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "podcred.metadata" (list . "webhook" "podcred-webhook") | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.webhook.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "podcred.selector" (list . "webhook") | nindent 6 }}
{{- end }}
