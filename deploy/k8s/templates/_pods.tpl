{{/* What the components' pods have in common. */}}

{{/* The part's `pod` values, as JSON. */}}
{{- define "kvrelay.pod" -}}
{{ (.pool | default (get .Values .part) | default dict).pod | default dict | toJson }}
{{- end }}

{{/* Without the chart's version, which would restart every pod at every upgrade. */}}
{{- define "kvrelay.podMetadata" -}}
{{- $pod := include "kvrelay.pod" . | fromJson -}}
labels:
  {{- include "kvrelay.selector" . | nindent 2 }}
  {{- range $label, $value := $pod.labels }}
  {{ quote $label }}: {{ quote $value }}
  {{- end }}
annotations: {{ merge (dict "kvrelay/signs-requests" "true") ($pod.annotations | default dict) | toJson }}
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
{{- $pod := include "kvrelay.pod" . | fromJson }}
{{- with $pod.serviceAccountName | default (include "kvrelay.serviceAccount" .) }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- $passed := pick $pod "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "schedulerName" }}
{{- range $field, $value := $passed }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}

{{/* One without a securityContext gets the chart's, so that the pod still meets the `restricted` level. */}}
{{- define "kvrelay.initContainers" -}}
{{- with (include "kvrelay.pod" . | fromJson).initContainers }}
initContainers:
  {{- range . }}
  {{- $confined := dict "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) }}
  - {{ set . "securityContext" (.securityContext | default $confined) | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The Secrets that a part has as files, as JSON by the volume's name. Each is mounted at /secrets/NAME. */}}
{{- define "kvrelay.secretVolumes" -}}
{{- $secrets := dict }}
{{- if eq (include "kvrelay.scheme" .) "https" }}
  {{- $_ := set $secrets "tls" (dict "secretName" (get .Values .part).tls.secret) }}
{{- end }}
{{- if and (ne .part "bootstrap") (.Values.bootstrap.tls).secret }}
  {{- $items := list (dict "key" "ca.crt" "path" "ca.crt") }}
  {{- $_ := set $secrets "bootstrap-ca" (dict "secretName" .Values.bootstrap.tls.secret "items" $items) }}
{{- end }}
{{- if and (eq .part "router") .Values.keys.tenantsSecret }}
  {{- $_ := set $secrets "tenants" (dict "secretName" .Values.keys.tenantsSecret) }}
{{- end }}
{{- toJson $secrets }}
{{- end }}

{{/* The flags for those files. */}}
{{- define "kvrelay.securityFlags" -}}
{{- $secrets := include "kvrelay.secretVolumes" . | fromJson }}
{{- if hasKey $secrets "tls" }}
- --tls-cert=/secrets/tls/tls.crt
- --tls-key=/secrets/tls/tls.key
{{- end }}
{{- if hasKey $secrets "bootstrap-ca" }}
- --tls-ca=/secrets/bootstrap-ca/ca.crt
{{- end }}
{{- if hasKey $secrets "tenants" }}
- --key-file=/secrets/tenants/tenants.yaml
{{- end }}
{{- end }}

{{/* The mounts and the volumes that every part has, to which it adds its own. */}}
{{- define "kvrelay.volumeMounts" -}}
- {name: tmp, mountPath: /tmp}
{{- range $name, $_ := include "kvrelay.secretVolumes" . | fromJson }}
- {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
{{- end }}
{{- range (include "kvrelay.pod" . | fromJson).volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "kvrelay.volumes" -}}
- {name: tmp, emptyDir: {}}
{{- range $name, $secret := include "kvrelay.secretVolumes" . | fromJson }}
- {name: {{ $name }}, secret: {{ toJson $secret }}}
{{- end }}
{{- range (include "kvrelay.pod" . | fromJson).volumes }}
- {{ toJson . }}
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
{{- $image := empty .role | ternary "router" "node" -}}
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

{{/*
Takes the context, the path that says that the component has started, the seconds that it has for that, and the path
for its readiness if that is not /ready.
*/}}
{{- define "kvrelay.probes" -}}
{{- $scheme := include "kvrelay.scheme" (first .) | upper -}}
startupProbe:
  httpGet: {path: {{ index . 1 }}, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: {{ div (index . 2) 2 }}
readinessProbe:
  httpGet: {path: {{ index (append . "/ready") 3 }}, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 3
livenessProbe:
  httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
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
