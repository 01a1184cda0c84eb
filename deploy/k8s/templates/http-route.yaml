{{- with .Values.httpRoute }}
{{- if .enabled }}
{{- $context := merge (dict "part" "router") $ }}
{{- $service := include "kvrelay.name" $context }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "kvrelay.metadata" $context | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    {{- /* Before Gateway API 1.2, a rule takes eight matches. */}}
    {{- range $paths := chunk 8 $.Values.ingress.paths }}
    - matches:
        {{- range $paths }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      {{- /* Envoy would cut a reply after 15 s. */}}
      timeouts: {request: {{ $.Values.httpRoute.timeout | default "0s" }}}
      backendRefs:
        {{- with $.Values.httpRoute.inferencePool }}
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ quote . }}}
        {{- else }}
        - {name: {{ $service }}, port: {{ $.Values.router.service.port }}}
        {{- end }}
    {{- end }}
{{- if ($.Values.router.tls).secret }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
metadata:
  {{- include "kvrelay.metadata" $context | nindent 2 }}
spec:
  targetRefs:
    - {group: "", kind: Service, name: {{ $service }}}
  validation:
    hostname: {{ first .hostnames | quote }}
    {{- with .caConfigMap }}
    caCertificateRefs:
      - {group: "", kind: ConfigMap, name: {{ quote . }}}
    {{- else }}
    wellKnownCACertificates: System
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
