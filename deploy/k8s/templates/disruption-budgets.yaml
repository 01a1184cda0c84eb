{{- if .Values.disruptionBudgets.enabled }}
{{- range include "kvrelay.pools" . | fromJsonArray | concat (list (dict "part" "router") (dict "part" "bootstrap")) }}
{{- with merge . $ }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudgets.maxUnavailable }}
  {{- /* In an update or a release no node is ready, and they may hold the only copies of the weights. */}}
  unhealthyPodEvictionPolicy: {{ empty .role | ternary "AlwaysAllow" "IfHealthyBudget" }}
  selector:
    matchLabels:
      {{- include "kvrelay.selector" . | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
