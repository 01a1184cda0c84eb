{{- range $role, $metric := dict "prefill" "kvrelay_queued_tokens" "decode" "kvrelay_token_usage" }}
{{- $pool := get $.Values $role }}
{{- if $pool.autoscaling.enabled }}
{{- with merge (dict "part" $role) $ }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "kvrelay.name" . }}}
  minReplicas: {{ $pool.replicas }}
  maxReplicas: {{ $pool.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ $metric }}}
        target: {type: AverageValue, averageValue: {{ toJson $pool.autoscaling.target | quote }}}
  behavior:
    {{- /* A node takes minutes to start, and its prefix cache goes with it. */}}
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
{{- end }}
{{- end }}
{{- end }}
