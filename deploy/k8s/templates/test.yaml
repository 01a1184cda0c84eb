{{- with merge (dict "part" "test") . }}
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
        - {name: ROUTER, value: "http://{{ .Release.Name }}-router:{{ .Values.router.service.port }}"}
        {{- if .Values.prefill.replicas }}
        - {name: HANDED_OFF_FROM, value: {{ dig "flags" "local-prefill-below" "measured" .Values.decode | toJson | trimAll "\"" | quote }}}
        {{- end }}
        {{- include "kvrelay.keysEnv" . | nindent 8 }}
      resources: {{ toJson (.Values.router.pod).resources }}
{{- end }}
