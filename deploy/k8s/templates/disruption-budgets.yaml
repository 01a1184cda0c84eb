{{- if .Values.disruptionBudgets.enabled }}
{{- range $part := include "kvrelay.pools" . | splitList " " | concat (list "router" "bootstrap") }}
{{- with merge (dict "part" $part) $ }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudgets.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kvrelay.selector" . | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
