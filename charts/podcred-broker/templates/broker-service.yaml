{{- $portName := include "podcred-broker.portName" . -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "podcred-broker.metadata" (list .) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    {{- include "podcred-broker.selector" . | nindent 4 }}
  {{- with .Values.service }}
  type: {{ .type }}
  {{- if ne .type "ClusterIP" }}
  externalTrafficPolicy: {{ .externalTrafficPolicy }}
  {{- end }}
  {{- with .loadBalancerClass }}
  loadBalancerClass: {{ quote . }}
  {{- end }}
  {{- with .loadBalancerSourceRanges }}
  loadBalancerSourceRanges:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  ports:
    - name: {{ $portName }}
      appProtocol: {{ $portName }}
      port: {{ .port }}
      targetPort: {{ $portName }}
      {{- with .nodePort }}
      nodePort: {{ . }}
      {{- end }}
  {{- end }}
