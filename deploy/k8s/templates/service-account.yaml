{{- if (.Values.serviceAccount).create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kvrelay.serviceAccount" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvrelay.release" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- end }}
