{{- if not .Values.keys.existingSecret }}
{{- /* Old and new pods must know each other during an upgrade, so a key is made only once. */}}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (include "kvrelay.keysSecret" .) | dig "data" dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvrelay.metadata" (merge (dict "part" "keys") .) | nindent 2 }}
data:
  {{- range $key := list "cluster-secret" "admin-key" "api-key" "metrics-key" }}
  {{ $key }}: {{ get $kept $key | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
{{- end }}
