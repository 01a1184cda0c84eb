{{- with .Values.ingress }}
{{- if .enabled }}
{{- $scheme := include "kvrelay.scheme" (merge (dict "part" "router") $) }}
{{- /* nginx would allow a body of 1 MB and a silence of 60 s. The router takes 16 MiB, and says so itself. */}}
{{- $annotations := dict
  "nginx.ingress.kubernetes.io/proxy-body-size" "32m"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600"
  "nginx.ingress.kubernetes.io/proxy-send-timeout" "3600"
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-request-buffering" "off"
  "nginx.ingress.kubernetes.io/backend-protocol" (upper $scheme)
  "nginx.org/client-max-body-size" "32m"
  "nginx.org/proxy-read-timeout" "3600s"
  "nginx.org/proxy-send-timeout" "3600s"
  "nginx.org/proxy-buffering" "False" }}
{{- if eq $scheme "https" }}
  {{- $_ := set $annotations "nginx.org/ssl-services" (printf "%s-router" $.Release.Name) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "kvrelay.metadata" (merge (dict "part" "router") $) | nindent 2 }}
  annotations: {{ .annotations | default dict | mergeOverwrite $annotations | toJson }}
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
              service: {name: {{ $.Release.Name }}-router, port: {name: {{ $scheme }}}}
          {{- end }}
{{- end }}
{{- end }}
