{{- with merge (dict "part" "test") . }}
{{- $thresholds := dict }}
{{- range include "kvrelay.models" . | fromJsonArray }}
  {{- $threshold := dig "flags" "local-prefill-below" "measured" .decode | toJson | trimAll "\"" }}
  {{- $_ := set $thresholds (empty .prefix | ternary "" .servedName) (empty .prefill.replicas | ternary "" $threshold) }}
{{- end }}
{{- $scheme := include "kvrelay.scheme" (merge (dict "part" "router") $) }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "kvrelay.metadata" . | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "kvrelay.podSpec" (merge (dict "part" "router") $) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "kvrelay.container" . | nindent 6 }}
      command:
        - python
        - -c
        - |
          {{- .Files.Get "scripts/smoke.py" | nindent 10 }}
      env:
        - {name: ROUTER, value: "{{ $scheme }}://{{ .Release.Name }}-router:{{ .Values.router.service.port }}"}
        - {name: HANDED_OFF_FROM, value: {{ toJson $thresholds | quote }}}
        {{- with .Values.keys.tenantsSecret }}
        - {name: HAS_TENANTS, value: "1"}
        - {name: KVRELAY_API_KEY, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: test-key, optional: true}}}
        {{- end }}
        {{- include "kvrelay.keysEnv" . | nindent 8 }}
      resources: {{ toJson (.Values.router.pod).resources }}
{{- end }}
