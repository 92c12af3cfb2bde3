{{/*
Objects have fixed names and none is cluster-wide, so each trust domain's broker takes a namespace
of its own. Whoever can run pods or read Secrets there can sign for the whole domain.
*/}}

{{- define "podcred-broker.selector" -}}
app.kubernetes.io/name: podcred-broker
app.kubernetes.io/component: broker
{{- end }}

{{/* Takes (list $), and perhaps more labels. The chart's own win. */}}
{{- define "podcred-broker.labels" -}}
{{- $ := first . }}
{{- $labels := include "podcred-broker.selector" $ | fromYaml }}
{{- $_ := set $labels "app.kubernetes.io/instance" $.Release.Name }}
{{- $_ = set $labels "app.kubernetes.io/version" $.Chart.AppVersion }}
{{- $_ = set $labels "app.kubernetes.io/managed-by" $.Release.Service }}
{{- range append (rest .) $.Values.commonLabels }}
{{- $labels = merge $labels (default dict .) }}
{{- end }}
{{- toYaml $labels }}
{{- end }}

{{/* Takes (list $), and perhaps more labels. */}}
{{- define "podcred-broker.metadata" -}}
name: podcred-broker
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "podcred-broker.labels" . | nindent 2 }}
{{- end }}

{{- define "podcred-broker.image" -}}
{{- with .Values.image }}
{{- if .digest }}{{ .repository }}@{{ .digest }}
{{- else }}{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}
{{- end }}
{{- end }}
{{- end }}

{{/* The broker's file as text, however it was given. */}}
{{- define "podcred-broker.file" -}}
{{- if kindIs "string" .Values.config }}{{ .Values.config }}{{ else }}{{ toYaml .Values.config }}{{ end }}
{{- end }}

{{- define "podcred-broker.portName" -}}
{{ .Values.tls.plainHttp | ternary "http" "https" }}
{{- end }}

{{/* The variables that the chart sets, as a map. */}}
{{- define "podcred-broker.variables" -}}
AWS_REGION: {{ quote .Values.region }}
{{- with .Values.aws }}
{{- if not .instanceMetadata }}
AWS_EC2_METADATA_DISABLED: "true"
{{- end }}
{{- if .roleArn }}
AWS_ROLE_ARN: {{ quote .roleArn }}
AWS_ROLE_SESSION_NAME: podcred-broker
AWS_WEB_IDENTITY_TOKEN_FILE: /var/run/secrets/podcred.dev/aws/token
{{- end }}
{{- end }}
{{- with .Values.proxy }}
{{- with .https }}
HTTPS_PROXY: {{ quote . }}
{{- end }}
{{- with .http }}
HTTP_PROXY: {{ quote . }}
{{- end }}
{{- if or .https .http }}
NO_PROXY: {{ concat (default list .noProxy) (list ".svc" ".cluster.local") | join "," | quote }}
{{- end }}
{{- end }}
{{- end }}
