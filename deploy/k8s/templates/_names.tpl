{{/* Names and labels. Most templates here and in _pods.tpl take the root context with a `part` merged in. */}}

{{- define "kvrelay.name" -}}
{{ .Release.Name }}-{{ .part }}
{{- end }}

{{- define "kvrelay.release" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvrelay.selector" -}}
{{ include "kvrelay.release" . }}
app.kubernetes.io/component: {{ .part }}
{{- end }}

{{/* It ends in the labels, so that a caller can add to them. */}}
{{- define "kvrelay.metadata" -}}
name: {{ include "kvrelay.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kvrelay.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "kvrelay.keysSecret" -}}
{{ .Values.keys.existingSecret | default (printf "%s-keys" .Release.Name) }}
{{- end }}

{{/* The pools that have pods, with spaces between them. */}}
{{- define "kvrelay.pools" -}}
{{ if .Values.prefill.replicas }}prefill {{ end }}decode
{{- end }}

{{/* Replicas are named one by one: behind a single address, a client could not leave one that has lost etcd. */}}
{{- define "kvrelay.bootstrapUrls" -}}
{{- if .Values.bootstrap.etcd.urls }}
  {{- range $index := until (int .Values.bootstrap.replicas) }}
    {{- if $index }},{{ end }}http://{{ $.Release.Name }}-bootstrap-{{ $index }}.{{ $.Release.Name }}-bootstraps:8998
  {{- end }}
{{- else -}}
  http://{{ .Release.Name }}-bootstrap:8998
{{- end }}
{{- end }}
