{{- define "kvrelay.monitoringMetadata" -}}
{{ include "kvrelay.metadata" . }}
{{- range $label, $value := .Values.monitoring.labels }}
  {{ $label }}: {{ quote $value }}
{{- end }}
{{- end }}

{{- if .Values.monitoring.serviceMonitor }}
{{- range include "kvrelay.pools" . | fromJsonArray }}
{{- with merge . $ }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvrelay.metadata" (merge (dict "part" (include "kvrelay.scrapedPart" .)) .) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "kvrelay.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .pool.port }}, targetPort: http}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "kvrelay.monitoringMetadata" (merge (dict "part" "metrics") .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kvrelay.release" . | nindent 6 }}
  endpoints:
    {{- $hasTls := or (.Values.router.tls).secret (.Values.bootstrap.tls).secret }}
    {{- range empty $hasTls | ternary (list "http") (list "http" "https") }}
    - port: {{ . }}
      scheme: {{ . }}
      {{- if eq . "https" }}
      {{- /* A pod is scraped at its address, which no certificate names. Only the metrics key is sent. */}}
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
      {{- if $.Values.keys.tenantsSecret }}
      authorization: {credentials: {name: {{ include "kvrelay.keysSecret" $ | quote }}, key: metrics-key}}
      {{- end }}
      path: /metrics
      {{- /* Or each router would repeat every node's series. */}}
      params: {nodes: ["0"]}
      interval: {{ $.Values.monitoring.interval }}
    {{- end }}
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kvrelay.monitoringMetadata" (merge (dict "part" "alerts") .) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | required "the chart lacks files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvrelay.monitoringMetadata" (merge (dict "part" "dashboard") .) | nindent 2 }}
    grafana_dashboard: "1"
data:
  kvrelay.json: {{ .Files.Get "files/grafana.json" | required "the chart lacks files/grafana.json" | toJson }}
{{- end }}
