apiVersion: v1
kind: Service
metadata:
  {{- include "podcred.metadata" (list . "webhook" "podcred-webhook") | nindent 2 }}
spec:
  selector:
    {{- include "podcred.selector" (list . "webhook") | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
