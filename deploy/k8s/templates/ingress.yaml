{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "kvrelay.metadata" (merge (dict "part" "router") $) | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- range .paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service: {name: {{ $.Release.Name }}-router, port: {name: http}}
          {{- end }}
{{- end }}
{{- end }}
