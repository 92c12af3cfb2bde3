{{- if .Values.webhook.allowedCIDRs -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "podcred.metadata" (list . "webhook" "podcred-webhook") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "podcred.selector" (list . "webhook") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: {{ .Values.webhook.port }}}
      from:
        {{- range .Values.webhook.allowedCIDRs }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
    - ports:
        - {protocol: TCP, port: {{ .Values.webhook.adminPort }}}
{{- end }}
