{{- if .Values.webhook.certManager.enabled }}
{{- $self := list . "webhook" }}
{{- if not .Values.webhook.certManager.issuerRef -}}
# A lasting CA, so that renewing the serving certificate leaves the caBundle as it is.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "podcred.metadata" (append $self "podcred-self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "podcred.metadata" (append $self "podcred-webhook-ca") | nindent 2 }}
spec:
  isCA: true
  commonName: podcred-webhook-ca
  duration: 87600h
  secretName: podcred-webhook-ca
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: podcred-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "podcred.metadata" (append $self "podcred-webhook-ca") | nindent 2 }}
spec:
  ca: {secretName: podcred-webhook-ca}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "podcred.metadata" (append $self "podcred-webhook") | nindent 2 }}
spec:
  secretName: podcred-webhook-certificate
  dnsNames: [podcred-webhook.{{ .Release.Namespace }}.svc]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef:
    {{- .Values.webhook.certManager.issuerRef | default (dict "name" "podcred-webhook-ca") | toYaml | nindent 4 }}
{{- end }}
