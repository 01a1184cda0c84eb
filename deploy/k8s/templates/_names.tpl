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

{{/* What runs a pool's pods. A LeaderWorkerSet starts, restarts and replaces all pods of a node together. */}}
{{- define "kvrelay.poolKind" -}}
{{- if gt (int .pool.hosts) 1 -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
{{- else -}}
apiVersion: apps/v1
kind: Deployment
{{- end }}
{{- end }}

{{/* The `part` of the Service through which a pool is scraped. A LeaderWorkerSet makes one of its own name. */}}
{{- define "kvrelay.scrapedPart" -}}
{{ .part }}{{ if gt (int .pool.hosts) 1 }}-metrics{{ end }}
{{- end }}

{{- define "kvrelay.keysSecret" -}}
{{ .Values.keys.existingSecret | default (printf "%s-keys" .Release.Name) }}
{{- end }}

{{- define "kvrelay.serviceAccount" -}}
{{- with .Values.serviceAccount }}{{ .name | default (.create | default false | ternary $.Release.Name "") }}{{ end }}
{{- end }}

{{/* http or https, which also names the port of a part's Service. */}}
{{- define "kvrelay.scheme" -}}
{{- $tls := (get .Values .part | default dict).tls | default dict }}
{{- if and $tls.secret (not $tls.prepare) }}https{{ else }}http{{ end }}
{{- end }}

{{/* Replicas are named one by one: behind a single address, a client could not leave one that has lost etcd. */}}
{{- define "kvrelay.bootstrapUrls" -}}
{{- $hosts := list (printf "%s-bootstrap" .Release.Name) }}
{{- if .Values.bootstrap.etcd.urls }}
  {{- $hosts = list }}
  {{- range $index := until (int .Values.bootstrap.replicas) }}
    {{- $hosts = append $hosts (printf "%s-bootstrap-%d.%s-bootstraps" $.Release.Name $index $.Release.Name) }}
  {{- end }}
{{- end }}
{{- $schemes := list (include "kvrelay.scheme" (dict "Values" .Values "part" "bootstrap")) }}
{{- if (.Values.bootstrap.tls).prepare }}
  {{- $schemes = append $schemes "https" }}
{{- end }}
{{- $urls := list }}
{{- range $scheme := $schemes }}
  {{- range $hosts }}
    {{- $urls = append $urls (printf "%s://%s:8998" $scheme .) }}
  {{- end }}
{{- end }}
{{- join "," $urls }}
{{- end }}
