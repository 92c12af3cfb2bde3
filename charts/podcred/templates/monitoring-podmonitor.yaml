{{- if .Values.monitoring.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "podcred.metadata" (list . "monitoring" "podcred" .Values.monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: podcred
  podMetricsEndpoints:
    - port: admin
      interval: {{ .Values.monitoring.podMonitor.interval }}
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: webhook}
        - {action: replace, targetLabel: job, replacement: podcred-webhook}
    {{- if .Values.credserver.enabled }}
    # The credserver declares no port, so its address is put together here.
    - interval: {{ .Values.monitoring.podMonitor.interval }}
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: credserver}
        - {action: replace, targetLabel: job, replacement: podcred-credserver}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_ip]
          regex: "([^:]+)"
          targetLabel: __address__
          replacement: "$1:{{ .Values.credserver.adminPort }}"
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_ip]
          regex: "(.*:.*)"
          targetLabel: __address__
          replacement: "[$1]:{{ .Values.credserver.adminPort }}"
    {{- end }}
{{- end }}
