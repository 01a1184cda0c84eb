{{- with merge (dict "part" "router") . }}
{{- $router := .Values.router }}
{{- $models := include "kvrelay.models" . | fromJsonArray }}
{{- $needsVolume := include "kvrelay.routerFlagsOnVolume" . }}
{{- $startupSeconds := 0 }}
{{- range $models }}
  {{- $needsVolume = or $needsVolume (hasPrefix "/" .name) }}
  {{- $startupSeconds = max $startupSeconds .decode.startupSeconds }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "kvrelay.metadata" . | nindent 2 }}
  annotations: {{ toJson $router.service.annotations }}
spec:
  type: {{ $router.service.type }}
  selector:
    {{- include "kvrelay.selector" . | nindent 4 }}
  ports:
    - {name: {{ include "kvrelay.scheme" . }}, port: {{ $router.service.port }}, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvrelay.metadata" (merge (dict "part" "control") $) | nindent 2 }}
spec:
  {{- /* No router is ready while the nodes are released, and one must take the command that ends that. */}}
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "kvrelay.selector" . | nindent 4 }}
  ports:
    {{- /* Under the name `http`, each router would be scraped twice. */}}
    - {name: control, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  replicas: {{ $router.replicas }}
  minReadySeconds: {{ .Values.minReadySeconds }}
  {{- /* A router is ready only once a decode node is. */}}
  progressDeadlineSeconds: {{ add $startupSeconds .Values.minReadySeconds 600 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "kvrelay.selector" . | nindent 6 }}
  template:
    metadata:
      {{- include "kvrelay.podMetadata" . | nindent 6 }}
    spec:
      {{- include "kvrelay.podSpec" . | nindent 6 }}
      {{- include "kvrelay.spread" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $router.pauseSeconds .Values.drainSeconds 10 }}
      {{- include "kvrelay.initContainers" . | indent 6 }}
      containers:
        - name: router
          {{- include "kvrelay.container" . | nindent 10 }}
          command: [kvrelay, router]
          args:
            {{- include "kvrelay.flags" (dict
              "host" $router.host
              "port" 8000
              "bootstrap" (include "kvrelay.bootstrapUrls" .)
              "model" (first $models).source
              "served-model-name" (first $models).servedName
              "drain-seconds" .Values.drainSeconds
              "otlp-endpoint" $router.otlpEndpoint
              | merge ($router.flags | default dict | deepCopy)) | trim | nindent 12 }}
            {{- include "kvrelay.securityFlags" . | indent 12 }}
          env:
            {{- include "kvrelay.env" . | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
          {{- include "kvrelay.probes" (list . "/health" 300) | nindent 10 }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ $router.pauseSeconds }}}
          resources: {{ toJson ($router.pod).resources }}
          volumeMounts:
            {{- include "kvrelay.volumeMounts" . | nindent 12 }}
            - {name: models, mountPath: /models}
      volumes:
        {{- include "kvrelay.volumes" . | nindent 8 }}
        - name: models
          {{- /* A tokenizer from the hub is too small to tie the routers to the nodes' volume. */}}
          {{- if $needsVolume }}
          {{- toYaml .Values.model.volume | nindent 10 }}
          {{- else }}
          emptyDir: {}
          {{- end }}
{{- end }}
