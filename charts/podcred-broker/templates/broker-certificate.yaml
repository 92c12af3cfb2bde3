{{- with .Values.tls.certManager }}
{{- if .issuerRef -}}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "podcred-broker.metadata" (list $) | nindent 2 }}
spec:
  secretName: podcred-broker-certificate
  dnsNames:
    {{- .dnsNames | default (list (printf "podcred-broker.%s.svc" $.Release.Namespace)) | toYaml | nindent 4 }}
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef:
    {{- toYaml .issuerRef | nindent 4 }}
{{- end }}
{{- end }}
