{{- with .Values.ingress }}
{{- if .host -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "podcred-broker.metadata" (list $) | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote .host }}]
      {{- with .tlsSecretName }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: podcred-broker
                port: {name: {{ include "podcred-broker.portName" $ }}}
{{- end }}
{{- end }}
