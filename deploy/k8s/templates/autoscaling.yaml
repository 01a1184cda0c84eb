{{- define "kvrelay.scalingBehavior" -}}
{{- /* A node takes minutes to start, and its prefix cache goes with it. */ -}}
behavior:
  scaleDown:
    stabilizationWindowSeconds: 600
    policies:
      - {type: Pods, value: 1, periodSeconds: 120}
{{- end }}

{{- range include "kvrelay.pools" . | fromJsonArray }}
{{- if .pool.autoscaling.enabled }}
{{- with merge . $ }}
{{- $name := include "kvrelay.name" . }}
{{- $scaled := set (include "kvrelay.poolKind" . | fromYaml) "name" $name | toJson }}
{{- $metric := eq .role "prefill" | ternary "kvrelay_queued_tokens" "kvrelay_token_usage" }}
{{- /* Each pod of a data-parallel node reports a replica. The first stands for the node, as it does without KEDA. */}}
{{- $firstReplicas := gt (int .pool.dp) 1 | ternary `, node=~".*[.]dp0"` "" }}
{{- $target := toJson .pool.autoscaling.target | quote }}
---
{{- if (.Values.keda).enabled }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {{ $scaled }}
  minReplicaCount: {{ .pool.replicas }}
  maxReplicaCount: {{ .pool.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      {{- /* KEDA's own name for it can be too long for a label. */}}
      name: {{ $name }}
      {{- include "kvrelay.scalingBehavior" . | nindent 6 }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote .Values.keda.prometheusUrl }}
        query: 'sum({{ $metric }}{namespace="{{ .Release.Namespace }}", service="{{ .Release.Name }}-{{ include "kvrelay.scrapedPart" . }}"{{ $firstReplicas }}})'
        threshold: {{ $target }}
        {{- /* Or a pool that is not being scraped would count as idle. */}}
        ignoreNullValues: "false"
        {{- with .Values.keda.authModes }}
        authModes: {{ quote . }}
        {{- end }}
      {{- with .Values.keda.authentication }}
      authenticationRef: {name: {{ quote . }}}
      {{- end }}
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {{ $scaled }}
  minReplicas: {{ .pool.replicas }}
  maxReplicas: {{ .pool.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ $metric }}}
        target: {type: AverageValue, averageValue: {{ $target }}}
  {{- include "kvrelay.scalingBehavior" . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
