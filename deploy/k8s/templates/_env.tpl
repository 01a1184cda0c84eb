{{/* The components' environment variables. */}}

{{/* One in `pod.env` replaces the chart's, as the API server refuses a name that comes twice. */}}
{{- define "kvrelay.env" -}}
{{- $given := (include "kvrelay.pod" . | fromJson).env | default list }}
{{- $names := list }}
{{- range $given }}
  {{- $names = append $names .name }}
{{- end }}
{{- range include "kvrelay.ownEnv" . | fromYamlArray }}
{{- if not (has .name $names) }}
- {{ toJson . }}
{{- end }}
{{- end }}
{{- range $given }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "kvrelay.ownEnv" -}}
- {name: HOME, value: /tmp}
- {name: KVRELAY_LOG_FORMAT, value: {{ .Values.logFormat }}}
{{ include "kvrelay.fromSecret" (list "KVRELAY_CLUSTER_SECRET" (include "kvrelay.keysSecret" .) "cluster-secret") }}
{{- if include "kvrelay.allowsBearerToken" . }}
- {name: KVRELAY_ALLOW_BEARER_TOKEN, value: "true"}
{{- end }}
{{- if eq .part "router" }}
{{ include "kvrelay.keysEnv" . }}
{{- else }}
- {name: KVRELAY_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
{{- end }}
{{- if eq .part "bootstrap" }}
{{- with .Values.bootstrap.etcd.loginSecret }}
{{ include "kvrelay.fromSecret" (list "KVRELAY_ETCD_USER" . "username") }}
{{ include "kvrelay.fromSecret" (list "KVRELAY_ETCD_PASSWORD" . "password") }}
{{- end }}
{{- else }}
- {name: HF_HOME, value: /models/huggingface}
- {name: MODELSCOPE_CACHE, value: /models/modelscope}
{{- with .Values.model.tokenSecret }}
{{ include "kvrelay.fromSecret" (list "HF_TOKEN" . "token") }}
{{- end }}
{{- end }}
{{- if .role }}
- {name: KVRELAY_NODE_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
{{- if .Values.transfer.rdma.ipcLock }}
{{- /* As in the image, whose variables a command cannot refer to. */}}
- {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
{{- end }}
{{- end }}
{{- end }}

{{/* Not empty if pods may use the last release's token. That release's pods lack the annotation that ours have. */}}
{{- define "kvrelay.allowsBearerToken" -}}
{{- $given := .Values.keys.allowBearerToken }}
{{- if kindIs "bool" $given }}
  {{- if $given }}true{{ end }}
{{- else if .Release.IsUpgrade }}
  {{- $ours := include "kvrelay.release" . | fromYaml }}
  {{- range (lookup "v1" "Pod" .Release.Namespace "").items }}
    {{- $labels := dig "metadata" "labels" dict . }}
    {{- if and
      (deepEqual $ours (pick $labels "app.kubernetes.io/name" "app.kubernetes.io/instance"))
      (has (get $labels "app.kubernetes.io/component") (list "router" "bootstrap" "prefill" "decode"))
      (not (has .status.phase (list "Succeeded" "Failed")))
      (not (dig "metadata" "annotations" "kvrelay/signs-requests" "" .)) }}true{{ end }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "kvrelay.keysEnv" -}}
{{ include "kvrelay.fromSecret" (list "KVRELAY_ADMIN_KEY" (include "kvrelay.keysSecret" .) "admin-key") }}
{{- if and .Values.keys.requireApiKey (not .Values.keys.tenantsSecret) }}
{{ include "kvrelay.fromSecret" (list "KVRELAY_API_KEY" (include "kvrelay.keysSecret" .) "api-key") }}
{{- end }}
{{- if and .Values.keys.tenantsSecret .Values.monitoring.serviceMonitor }}
{{ include "kvrelay.fromSecret" (list "KVRELAY_METRICS_KEY" (include "kvrelay.keysSecret" .) "metrics-key") }}
{{- end }}
{{- end }}

{{/* Takes a variable, a Secret and a key in it. */}}
{{- define "kvrelay.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom: {secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}}}
{{- end }}
