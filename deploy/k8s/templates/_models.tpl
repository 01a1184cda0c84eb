{{/* The models and their pools, as JSON, since a template can return only text. */}}

{{/*
`model` and each entry of `models`, with what it leaves out filled in. `path` is its place in the values, `prefix`
begins its pools' names, and `source` is its --model.
*/}}
{{- define "kvrelay.models" -}}
{{- $models := list }}
{{- $shared := pick .Values "prefill" "decode" "nodes" | merge (omit .Values.model "name" "servedName" "revision" | deepCopy) }}
{{- if or .Values.model.name (not .Values.models) }}
  {{- $own := dict "path" "" "prefix" "" "adapters" .Values.adapters }}
  {{- $models = append $models (mergeOverwrite (deepCopy $shared) .Values.model $own
    (dict "name" (.Values.model.name | default "HuggingFaceTB/SmolLM2-135M-Instruct"))) }}
{{- end }}
{{- range $index, $entry := .Values.models }}
  {{- $own := dict "path" (printf "models[%d]." $index) "prefix" (include "kvrelay.modelPrefix" (list $ .servedName)) }}
  {{- $models = append $models (mergeOverwrite (deepCopy $shared) $entry $own) }}
{{- end }}
{{- range $models }}
  {{- $_ := set . "source" (empty .revision | ternary .name (printf "%s@%v" .name .revision)) }}
  {{- /* These nodes are the decode pool, so that an upgrade to them is a rolling one. */}}
  {{- if .nodes }}
    {{- $_ := set .prefill "replicas" 0 }}
    {{- $_ := set .decode "replicas" .nodes }}
  {{- end }}
{{- end }}
{{- toJson $models }}
{{- end }}

{{/* Takes the root and a served name. A name that does not fit into a DNS label is shortened, and gets a hash. */}}
{{- define "kvrelay.modelPrefix" -}}
{{- $name := last . }}
{{- $room := sub 54 (len (first .).Release.Name) | int }}
{{- $label := regexReplaceAll "[^a-z0-9]+" (lower $name) "-" | trimAll "-" }}
{{- if or (ne $label $name) (gt (len $label) $room) }}
  {{- $label = printf "%s-%s" (trunc (sub $room 6 | int) $label | trimAll "-") (sha256sum $name | trunc 5) }}
{{- end }}
{{- $label }}-
{{- end }}

{{/* The pools that have pods. Merged with the root, each is a context with `part`, `role`, `pool` and `model`. */}}
{{- define "kvrelay.pools" -}}
{{- $pools := list }}
{{- range $model := include "kvrelay.models" . | fromJsonArray }}
  {{- range $role := list "prefill" "decode" }}
    {{- $pool := get $model $role }}
    {{- if $pool.replicas }}
      {{- $pools = append $pools (dict "part" (print $model.prefix $role) "role" $role "pool" $pool "model" $model) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{/* The values for routers that name something under /models, apart from the models' own folders. */}}
{{- define "kvrelay.routerFlagsOnVolume" -}}
{{- range $flag, $value := .Values.router.flags }}
  {{- if hasPrefix "/models/" (toString $value) }}router.flags.{{ $flag }} {{ end }}
{{- end }}
{{- range $index, $model := .Values.models }}
  {{- if dig "routerFlags" "chat-template" "" $model }}models[{{ $index }}].routerFlags.chat-template {{ end }}
{{- end }}
{{- end }}
