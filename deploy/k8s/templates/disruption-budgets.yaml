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
  {{- /* In an update or a release no node is ready, and they may hold the only copies of the weights. */}}
  unhealthyPodEvictionPolicy: {{ has $part (list "prefill" "decode") | ternary "IfHealthyBudget" "AlwaysAllow" }}
  selector:
    matchLabels:
      {{- include "kvrelay.selector" . | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
