{{- if .Values.monitoring.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "podcred-broker.metadata" (list . .Values.monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "podcred-broker.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      interval: {{ .Values.monitoring.podMonitor.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: podcred-broker}
{{- end }}
