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
{{- $metrics := dict "prefill" "kvrelay_queued_tokens" "decode" "kvrelay_token_usage" }}
{{- /* Nodes with automatic roles follow both, as those that prefill hold few pages however busy they are. */}}
{{- $roles := empty .model.nodes | ternary (list .role) (list "decode" "prefill") }}
{{- $context := . }}
{{- /* Each pod of a data-parallel node reports a replica. The first stands for the node, as it does without KEDA. */}}
{{- $firstReplicas := gt (int .pool.dp) 1 | ternary `, node=~".*[.]dp0"` "" }}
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
    {{- range $role := $roles }}
    {{- with $context }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote .Values.keda.prometheusUrl }}
        query: 'sum({{ get $metrics $role }}{namespace="{{ .Release.Namespace }}", service="{{ .Release.Name }}-{{ include "kvrelay.scrapedPart" . }}"{{ $firstReplicas }}})'
        threshold: {{ toJson (get .model $role).autoscaling.target | quote }}
        {{- /* Or a pool that is not being scraped would count as idle. */}}
        ignoreNullValues: "false"
        {{- with .Values.keda.authModes }}
        authModes: {{ quote . }}
        {{- end }}
      {{- with .Values.keda.authentication }}
      authenticationRef: {name: {{ quote . }}}
      {{- end }}
    {{- end }}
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
    {{- range $role := $roles }}
    - type: Pods
      pods:
        metric: {name: {{ get $metrics $role }}}
        target: {type: AverageValue, averageValue: {{ toJson (get $context.model $role).autoscaling.target | quote }}}
    {{- end }}
  {{- include "kvrelay.scalingBehavior" . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
