{{/* What the components' pods have in common. */}}

{{/* Without the chart's version, which would restart every pod at every upgrade. */}}
{{- define "kvrelay.podMetadata" -}}
labels:
  {{- include "kvrelay.selector" . | nindent 2 }}
{{- with ((get .Values .part).pod).annotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "kvrelay.podSpec" -}}
{{- /* A Service called kvrelay would set KVRELAY_PORT. */ -}}
enableServiceLinks: false
{{- /* As process 1, a program that is still starting would ignore SIGTERM. */}}
shareProcessNamespace: true
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- $pod := (get .Values .part).pod | default dict }}
{{- range $field, $value := pick $pod "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}

{{- define "kvrelay.spread" -}}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "kvrelay.selector" . | nindent 8 }}
{{- end }}

{{- define "kvrelay.container" -}}
{{- $image := has .part (list "prefill" "decode") | ternary "node" "router" -}}
image: {{ get .Values.images $image | default (printf "kvrelay-%s:%s" $image .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.images.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- if and (eq $image "node") .Values.transfer.rdma.ipcLock }}
    add: [IPC_LOCK]
    {{- end }}
{{- end }}

{{/* Takes the path that says that the component has started, and the seconds that it has for that. */}}
{{- define "kvrelay.probes" -}}
startupProbe:
  httpGet: {path: {{ first . }}, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: {{ div (last .) 2 }}
readinessProbe:
  httpGet: {path: /ready, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 3
livenessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3
{{- end }}

{{/* Takes a dict of flags. JSON keeps a million from becoming 1e+06. */}}
{{- define "kvrelay.flags" -}}
{{- range $flag, $value := . }}
  {{- if kindIs "bool" $value }}
    {{- if $value }}
- --{{ $flag }}
    {{- end }}
  {{- else if not (has $value (list "" nil)) }}
- {{ printf "--%s=%s" $flag (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes a quantity of memory, as Kubernetes writes one. */}}
{{- define "kvrelay.gib" -}}
{{- $unit := regexFind "[kKMGT]i?$" (toString .) }}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- divf (mulf (trimSuffix $unit (toString .)) (get $units $unit)) 1073741824 }}
{{- end }}

{{/* Those of the router's flags that name something under /models. */}}
{{- define "kvrelay.routerFlagsOnVolume" -}}
{{- range $flag, $value := .Values.router.flags }}
  {{- if hasPrefix "/models/" (toString $value) }}router.flags.{{ $flag }} {{ end }}
{{- end }}
{{- end }}
