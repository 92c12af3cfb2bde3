{{- if .Values.crds.enabled }}
{{- /* files/crds.yaml is the output of `podcred crds`. As templates, CRDs upgrade with the chart. */}}
{{- range regexSplit "(?m)^---$" (.Files.Get "files/crds.yaml") -1 }}
{{- with fromYaml . }}
{{- $_ := set .metadata "labels" (include "podcred.labels" (list $ "crds") | fromYaml) }}
{{- if $.Values.crds.keep }}
{{- $_ = set .metadata "annotations" (dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false") }}
{{- end }}
---
{{ toYaml . }}
{{- end }}
{{- end }}
{{- end }}
