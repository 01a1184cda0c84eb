{{/* The template of a node's pod. `host` is set if the node has several, and has this one's place among them. */}}
{{- define "kvrelay.nodePod" -}}
{{- $role := .role }}
{{- $pool := .pool }}
{{- $transfer := .Values.transfer }}
{{- $adapters := .model.adapters | default dict }}
{{- $disk := .Values.storage.disk }}
{{- $store := .Values.storage.mooncake }}
{{- $devices := $transfer.rdma.resources | default dict | deepCopy }}
{{- if $pool.gpus }}
  {{- $_ := set $devices $pool.gpuResource $pool.gpus }}
{{- end }}
{{- $routerOptions := dict }}
{{- range $flag, $value := .model.routerFlags }}
  {{- $_ := set $routerOptions (replace "-" "_" $flag) $value }}
{{- end }}
metadata:
  {{- include "kvrelay.podMetadata" . | nindent 2 }}
spec:
  {{- include "kvrelay.podSpec" . | nindent 2 }}
  terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
  {{- if $transfer.hostNetwork }}
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  {{- include "kvrelay.initContainers" . | indent 2 }}
  containers:
    - name: {{ $role }}
      {{- include "kvrelay.container" . | nindent 6 }}
      {{- if $transfer.rdma.ipcLock }}
      {{- /* Kubernetes only permits a capability to a user other than root; this takes it up. */}}
      {{- /* The loader removes LD_LIBRARY_PATH for such a program, and the GPU's driver may lie there. */}}
      command: [
        setpriv-ipc-lock, --inh-caps=+ipc_lock, --ambient-caps=+ipc_lock,
        env, LD_LIBRARY_PATH=$(LD_LIBRARY_PATH), kvrelay, {{ $role }}]
      {{- else }}
      command: [kvrelay, {{ $role }}]
      {{- end }}
      args:
        {{- include "kvrelay.flags" (dict
          "port" $pool.port
          "bootstrap" (include "kvrelay.bootstrapUrls" .)
          "model" .model.source
          "model-name" (empty .model.prefix | ternary "" .model.servedName)
          "router-options" (empty $routerOptions | ternary "" (toJson $routerOptions))
          "dtype" .model.dtype
          "quantization" .model.quantization
          "kv-dtype" .model.kvDtype
          "page-size" .model.pageSize
          "load-format" .model.loadFormat
          "weights-root" .model.weightsRoot
          "max-loras" ($adapters.max | default "")
          "max-lora-rank" ($adapters.maxRank | default "")
          "lora-root" $adapters.root
          "device" (empty $pool.gpus | ternary "cpu" "cuda")
          "tp" $pool.tp
          "dp" (gt (int $pool.dp) 1 | ternary $pool.dp "")
          "pp" (gt (int $pool.pp) 1 | ternary $pool.pp "")
          "nnodes" (empty .host | ternary "" $pool.hosts)
          "node-rank" (.host).rank
          "dist-init-addr" (empty .host | ternary "" (printf "%s:%d" (.host).first (int ($pool.rendezvousPort | default 29500))))
          "transfer" $transfer.backend
          "transfer-protocol" (eq $transfer.backend "local" | ternary "" $transfer.protocol)
          "ib-device" $transfer.rdma.devices
          "kv-checksum" $transfer.checksum
          "disk-cache" (empty $disk.gib | ternary "" "/cache")
          "disk-cache-gib" ($disk.gib | default "")
          "mooncake-store" $store.master
          "mooncake-store-gib" (empty $store.master | ternary "" $store.gib)
          "auto-role" (not (empty .model.nodes))
          "drain-seconds" .Values.drainSeconds
          | merge ($pool.flags | default dict | deepCopy)) | trim | nindent 8 }}
        {{- range $name, $path := $adapters.paths }}
        - {{ printf "--lora=%s=%s" $name $path | quote }}
        {{- end }}
        {{- include "kvrelay.securityFlags" . | indent 8 }}
      env:
        {{- include "kvrelay.env" . | trim | nindent 8 }}
      ports:
        - {name: http, containerPort: {{ $pool.port }}}
      {{- /* Only a node's first pod knows whether the node is ready. */}}
      {{- $paths := (.host).isWorker | default false | ternary (list "/health" "/health") (list "/started" "/ready") }}
      {{- include "kvrelay.probes" (list . (first $paths) $pool.startupSeconds (last $paths)) | nindent 6 }}
      resources: {{ ($pool.pod).resources | default dict | deepCopy | merge (dict "limits" $devices) | toJson }}
      volumeMounts:
        {{- include "kvrelay.volumeMounts" . | nindent 8 }}
        - {name: shm, mountPath: /dev/shm}
        - {name: models, mountPath: /models}
        {{- if $disk.gib }}
        - {name: cache, mountPath: /cache}
        {{- end }}
  volumes:
    {{- include "kvrelay.volumes" . | nindent 4 }}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $pool.sharedMemory }}}}
    - name: models
      {{- .Values.model.volume | default (dict "emptyDir" dict) | toYaml | nindent 6 }}
    {{- if $disk.gib }}
    {{- /* A pod that outgrows its emptyDir is evicted, and the folder's own list of files takes room too. */}}
    {{- $room := dict "sizeLimit" (printf "%dGi" (add1 (int (ceil $disk.gib)))) }}
    - name: cache
      {{- $disk.volume | default (dict "emptyDir" $room) | toYaml | nindent 6 }}
    {{- end }}
{{- end }}

{{- range include "kvrelay.pools" . | fromJsonArray }}
{{- with merge . $ }}
{{- $pool := .pool }}
{{- $rollout := $pool.surge | default false | ternary "{maxSurge: 1, maxUnavailable: 0}" "{maxSurge: 0, maxUnavailable: 1}" }}
---
{{ include "kvrelay.poolKind" . }}
metadata:
  {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  {{- if gt (int $pool.hosts) 1 }}
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ $rollout }}
  leaderWorkerTemplate:
    size: {{ $pool.hosts }}
    restartPolicy: RecreateGroupOnPodRestart
    {{- /* The first pod listens on its own address, as its name may still resolve to the pod that it replaces. */}}
    {{- $leader := dict "rank" 0 "first" "[$(KVRELAY_HOST)]" }}
    {{- $worker := dict "rank" "$(LWS_WORKER_INDEX)" "first" "$(LWS_LEADER_ADDRESS)" "isWorker" true }}
    leaderTemplate:
      {{- include "kvrelay.nodePod" (merge (dict "host" $leader) .) | trim | nindent 6 }}
    workerTemplate:
      {{- include "kvrelay.nodePod" (merge (dict "host" $worker) .) | trim | nindent 6 }}
  {{- else }}
  minReadySeconds: {{ .Values.minReadySeconds }}
  {{- /* A new pod may wait for a draining one's GPUs, and then for its image. */}}
  progressDeadlineSeconds: {{ add .Values.drainSeconds 600 $pool.startupSeconds .Values.minReadySeconds }}
  strategy:
    rollingUpdate: {{ $rollout }}
  selector:
    matchLabels:
      {{- include "kvrelay.selector" . | nindent 6 }}
  template:
    {{- include "kvrelay.nodePod" . | trim | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
