{{- /* Always present, so that the first association restarts nothing. */ -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "podcred.metadata" (list . "associations" "podcred-associations") | nindent 2 }}
data:
  associations.yaml: |
    # From the chart's values `associations` and `clusterAssociations`.
    {{- range .Values.associations }}
    ---
    apiVersion: podcred.dev/v1alpha1
    kind: IamRoleAssociation
    metadata:
      name: {{ quote .serviceAccount }}
      namespace: {{ quote .namespace }}
    spec:
      {{- omit . "namespace" "serviceAccount" | toYaml | nindent 6 }}
    {{- end }}
    {{- range .Values.clusterAssociations }}
    ---
    apiVersion: podcred.dev/v1alpha1
    kind: ClusterIamRoleAssociation
    metadata:
      name: {{ quote .name }}
    spec:
      {{- omit . "name" | toYaml | nindent 6 }}
    {{- end }}
