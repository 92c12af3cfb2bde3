apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "podcred.metadata" (list . "test" "podcred-test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation
    {{- with .Values.test.roleArn }}
    podcred.dev/role-arn: {{ quote . }}
    {{- end }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "podcred.metadata" (list . "test" "podcred-test" (dict "podcred.dev/inject" "always")) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    # It stays afterwards, for `helm test --logs`.
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  serviceAccountName: podcred-test
  restartPolicy: Never
  {{- include "podcred.podSpec" (list . "webhook") | nindent 2 }}
  {{- with .Values.webhook.tolerations }}
  tolerations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - name: self-test
      {{- include "podcred.container" . | nindent 6 }}
      args:
        - self-test
        {{- if .Values.test.roleArn }}
        - --require-credentials
        {{- end }}
      env:
        - name: PODCRED_INJECTED
          valueFrom:
            fieldRef: {fieldPath: "metadata.labels['podcred.dev/injected']"}
      {{- include "podcred.securityContext" . | nindent 6 }}
      resources:
        {{- toYaml .Values.sidecar.resources | nindent 8 }}
