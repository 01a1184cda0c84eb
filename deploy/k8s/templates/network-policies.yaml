{{- if .Values.networkPolicy.enabled }}
{{- $pools := list }}
{{- range include "kvrelay.pools" . | fromJsonArray }}
  {{- $pools = append $pools .part }}
{{- end }}
{{- range $part := append $pools "bootstrap" }}
{{- with merge (dict "part" $part) $ }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvrelay.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* On any port, as a node picks those for messages and transfers when it starts. */}}
    - from:
        - podSelector:
            matchLabels:
              {{- include "kvrelay.release" . | nindent 14 }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: NotIn, values: [bootstrap, test]}
    {{- if and .Values.networkPolicy.trainersFrom (ne $part "bootstrap") }}
    {{- /* Each member of a group for weights may dial the others, on ports that gloo or NCCL picks. */}}
    - from: {{ toJson .Values.networkPolicy.trainersFrom }}
    {{- end }}
    {{- with .Values.networkPolicy.metricsFrom }}
    - from: {{ toJson . }}
      ports:
        - port: http
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
