{{- /* Refuses values that pass the schema one by one, but cannot work together. */}}

{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" .Release.Name) }}
  {{- fail "the release's name goes into DNS names: begin it with a letter, use no dots, and at most 40 characters" }}
{{- end }}

{{- if eq (.Values.keys.existingSecret | default "") (printf "%s-keys" .Release.Name) }}
  {{- $notes := lookup "v1" "Secret" .Release.Namespace .Values.keys.existingSecret | dig "metadata" "annotations" dict }}
  {{- if and (eq (get $notes "meta.helm.sh/release-name") .Release.Name) (ne (get $notes "helm.sh/resource-policy") "keep") }}
    {{- fail "keys.existingSecret is the chart's own, which Helm would delete: annotate it helm.sh/resource-policy=keep" }}
  {{- end }}
{{- end }}

{{- if and (include "kvrelay.routerFlagsOnVolume" .) (not .Values.model.volume) }}
  {{- fail (printf "/models is empty without model.volume, but is named in %s" (include "kvrelay.routerFlagsOnVolume" .)) }}
{{- end }}

{{- $models := include "kvrelay.models" . | fromJsonArray }}
{{- if (first $models).prefix }}
  {{- if or .Values.model.servedName .Values.model.revision (.Values.adapters).paths }}
    {{- fail "model.servedName, model.revision and adapters need model.name: an entry of `models` has its own" }}
  {{- end }}
{{- end }}
{{- $served := list }}
{{- range $models }}
  {{- $path := .path | default "model." }}
  {{- if has (.servedName | default .name) $served }}
    {{- fail (printf "%sservedName is %s, which is another model's name" $path .servedName) }}
  {{- end }}
  {{- $served = append $served (.servedName | default .name) }}
  {{- if and (regexMatch "^[./~]" .name) (not (and .volume (regexMatch "^/models(/|$)" .name))) }}
    {{- fail (printf "%sname is a folder, so it must be under /models, with model.volume to supply it" $path) }}
  {{- end }}
  {{- if and .revision (regexMatch "^/|://|@" .name) }}
    {{- fail (printf "%srevision needs a name on a hub, without a revision of its own" $path) }}
  {{- end }}
  {{- if and (hasPrefix "/" (.weightsRoot | default "")) (not .volume) }}
    {{- fail (printf "%sweightsRoot is a folder, which each pod would have to itself: set model.volume" $path) }}
  {{- end }}
  {{- if and .prefill.replicas (eq $.Values.transfer.backend "local") }}
    {{- fail (printf "transfer.backend local cannot cross pods: use nixl or mooncake, or set %sprefill.replicas to 0" .path) }}
  {{- end }}
  {{- if and .nodes (eq $.Values.transfer.backend "local") }}
    {{- fail (printf "transfer.backend local cannot cross pods: %snodes needs nixl or mooncake" .path) }}
  {{- end }}
  {{- if and .nodes (gt (max .decode.dp .decode.pp) 1) }}
    {{- fail (printf "%snodes cannot have decode.dp or decode.pp, which keep no ITL target" .path) }}
  {{- end }}
  {{- if and (hasKey (.decode.flags | default dict) "target-itl") (gt (max .decode.dp .decode.pp) 1) }}
    {{- fail (printf "%sdecode.flags.target-itl cannot go with decode.dp or decode.pp, which keep no ITL target" .path) }}
  {{- end }}
  {{- if and .nodes .prefill.autoscaling.enabled }}
    {{- fail (printf "%snodes leaves no prefill pool to scale: use %sdecode.autoscaling" .path .path) }}
  {{- end }}
  {{- if and .prefill.replicas (eq .dtype "auto") (ne (empty .prefill.gpus) (empty .decode.gpus)) }}
    {{- fail (printf "a pool on CPUs and a pool on GPUs would choose different types and never pair: set %sdtype" $path) }}
  {{- end }}
{{- end }}

{{- with .Values.transfer }}
  {{- if and (eq .backend "local") (eq .protocol "rdma") }}
    {{- fail "transfer.backend local cannot cross pods, and has no RDMA: use nixl or mooncake" }}
  {{- end }}
  {{- if and (eq .protocol "rdma") (not .rdma.resources) }}
    {{- fail "transfer.protocol rdma needs transfer.rdma.resources, or the pods get no adapter" }}
  {{- end }}
  {{- if and (ne .protocol "rdma") (or .rdma.resources .rdma.devices .rdma.ipcLock) }}
    {{- fail "transfer.rdma is set, but KV would go over TCP: set transfer.protocol to rdma" }}
  {{- end }}
  {{- if and .hostNetwork $.Values.networkPolicy.enabled }}
    {{- fail "no policy can close ports under transfer.hostNetwork: turn networkPolicy off, and firewall the hosts" }}
  {{- end }}
{{- end }}

{{- with .Values.storage }}
  {{- if and .disk.gib .mooncake.master }}
    {{- fail "a node has one storage: set storage.disk.gib or storage.mooncake.master, not both" }}
  {{- end }}
  {{- if and .disk.volume (not .disk.gib) }}
    {{- fail "storage.disk.volume needs storage.disk.gib, the most that it may hold" }}
  {{- end }}
{{- end }}

{{- range $model := $models }}
{{- range $name := list "prefill" "decode" }}
  {{- $role := print $model.path $name }}
  {{- with get $model $name }}
    {{- $backend := dig "flags" "tp-backend" "" . }}
    {{- $ranks := mul .tp (.dp | default 1) (.pp | default 1) }}
    {{- $hosts := .hosts | default 1 | int }}
    {{- if mod $ranks $hosts }}
      {{- fail (printf "%s.hosts is %d, which does not divide its %d ranks: tp times dp times pp" $role $hosts $ranks) }}
    {{- end }}
    {{- if and (gt (int .dp) 1) (gt (int .pp) 1) }}
      {{- fail (printf "a node is data-parallel or has pipeline stages: set %s.dp or %s.pp, not both" $role $role) }}
    {{- end }}
    {{- $ofExperts := pick (.flags | default dict) "expert-dispatcher" "rebalance-steps" "spare-experts" "two-batch-tokens" }}
    {{- if and $ofExperts (le (int .dp) 1) }}
      {{- fail (printf "%s.flags.%s needs %s.dp above 1" $role (keys $ofExperts | sortAlpha | first) $role) }}
    {{- end }}
    {{- if and (gt $hosts 1) (gt (len (print $.Release.Name "-" $model.prefix $name)) 48) }}
      {{- fail (printf "with %s.hosts, the pool's name may have 48 characters: shorten the release's or the model's" $role) }}
    {{- end }}
    {{- $podRanks := div $ranks $hosts | int }}
    {{- $shared := and (lt (int .gpus) $podRanks) (eq $backend "gloo") }}
    {{- if and .gpus (ne (int .gpus) $podRanks) (not $shared) }}
      {{- fail (printf "%s.gpus is %v but its tp, dp, pp and hosts give each pod %d: each rank takes one GPU" $role .gpus $podRanks) }}
    {{- end }}
    {{- if and (not .gpus) (eq $backend "nccl") }}
      {{- fail (printf "tp-backend nccl needs %s.gpus" $role) }}
    {{- end }}
    {{- $limit := (((.pod).resources).limits).memory }}
    {{- if and $limit .replicas $.Values.storage.mooncake.master }}
      {{- $given := mulf $podRanks $.Values.storage.mooncake.gib }}
      {{- if le (include "kvrelay.gib" $limit | float64) $given }}
        {{- fail (printf "%s's memory limit is no more than the %v GiB that it gives to storage.mooncake" $role $given) }}
      {{- end }}
    {{- end }}
    {{- if and .autoscaling.enabled (or (not .replicas) (gt (int .replicas) (int .autoscaling.maxReplicas))) }}
      {{- fail (printf "%s.replicas is the least that autoscaling keeps: set it between 1 and maxReplicas" $role) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{- with .Values }}
  {{- if and (.keda).enabled (not (and .keda.prometheusUrl .monitoring.serviceMonitor)) }}
    {{- fail "keda.enabled needs keda.prometheusUrl, and monitoring.serviceMonitor to give that Prometheus the series" }}
  {{- end }}
  {{- if ne (empty (.keda).authentication) (empty (.keda).authModes) }}
    {{- fail "keda.authentication and keda.authModes need each other" }}
  {{- end }}
  {{- if and .keys.tenantsSecret (not .keys.requireApiKey) }}
    {{- fail "with keys.tenantsSecret every request needs a key: turn keys.requireApiKey on" }}
  {{- end }}
  {{- if and (.serviceAccount).annotations (not (.serviceAccount).create) }}
    {{- fail "serviceAccount.annotations need serviceAccount.create" }}
  {{- end }}
  {{- if and (.bootstrap.tls).prepare (not (.bootstrap.tls).secret) }}
    {{- fail "bootstrap.tls.prepare needs bootstrap.tls.secret" }}
  {{- end }}
  {{- if (.httpRoute).enabled }}
    {{- if not .httpRoute.parentRefs }}
      {{- fail "httpRoute.enabled needs httpRoute.parentRefs, which name the Gateway" }}
    {{- end }}
    {{- if and (.router.tls).secret (or .httpRoute.inferencePool (not (regexMatch "^[^*]" (join "" .httpRoute.hostnames)))) }}
      {{- fail "with router.tls, httpRoute needs the certificate's name first in its hostnames, and takes no inferencePool" }}
    {{- end }}
  {{- end }}
  {{- if and .monitoring.serviceMonitor .networkPolicy.enabled (not .networkPolicy.metricsFrom) }}
    {{- fail "the network policy would keep Prometheus out: name it in networkPolicy.metricsFrom" }}
  {{- end }}
  {{- if and .ingress.enabled (not .ingress.host) }}
    {{- fail "ingress.enabled needs ingress.host" }}
  {{- end }}
  {{- range .ingress.paths }}
    {{- if and (or $.Values.ingress.enabled ($.Values.httpRoute).enabled) (regexMatch "^/*(flush_cache/*)?$" .) }}
      {{- fail (printf "ingress.paths has %s, which would expose /flush_cache: call that from inside the cluster" .) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- with .Values.bootstrap.etcd }}
  {{- if and (not .urls) (gt (int $.Values.bootstrap.replicas) 1) }}
    {{- fail "bootstrap.replicas above 1 would each keep a directory of their own: set bootstrap.etcd.urls" }}
  {{- end }}
  {{- if and .urls $.Values.bootstrap.volume }}
    {{- fail "etcd keeps the desired state: remove bootstrap.volume" }}
  {{- end }}
  {{- if and (not .urls) (or .prefix .caSecret .clientSecret .loginSecret) }}
    {{- fail "bootstrap.etcd is set, but has no urls" }}
  {{- end }}
  {{- if and (or .caSecret .clientSecret) (contains "http://" (join "," .urls)) }}
    {{- fail "certificates for etcd need https:// in bootstrap.etcd.urls" }}
  {{- end }}
{{- end }}
