{{- if not .Values.webhook.certManager.enabled -}}
# The webhook fills this in. It is made here so that the webhook needs no right to create Secrets.
apiVersion: v1
kind: Secret
metadata:
  {{- include "podcred.metadata" (list . "webhook" "podcred-webhook-tls") | nindent 2 }}
type: Opaque
{{- end }}
