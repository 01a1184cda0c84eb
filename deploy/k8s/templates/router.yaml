{{- with merge (dict "part" "router") . }}
{{- $router := .Values.router }}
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
    - {name: http, port: {{ $router.service.port }}, targetPort: http}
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
  progressDeadlineSeconds: {{ add .Values.decode.startupSeconds .Values.minReadySeconds 600 }}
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
      containers:
        - name: router
          {{- include "kvrelay.container" . | nindent 10 }}
          command: [kvrelay, router]
          args:
            {{- include "kvrelay.flags" (dict
              "host" $router.host
              "port" 8000
              "bootstrap" (include "kvrelay.bootstrapUrls" .)
              "model" .Values.model.name
              "served-model-name" .Values.model.servedName
              "drain-seconds" .Values.drainSeconds
              "otlp-endpoint" $router.otlpEndpoint
              | merge ($router.flags | default dict | deepCopy)) | trim | nindent 12 }}
          env:
            {{- include "kvrelay.env" . | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
          {{- include "kvrelay.probes" (list "/health" 300) | nindent 10 }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ $router.pauseSeconds }}}
          resources: {{ toJson ($router.pod).resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: models, mountPath: /models}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: models
          {{- /* A tokenizer from the hub is too small to tie the routers to the nodes' volume. */}}
          {{- if or (hasPrefix "/" .Values.model.name) (include "kvrelay.routerFlagsOnVolume" .) }}
          {{- toYaml .Values.model.volume | nindent 10 }}
          {{- else }}
          emptyDir: {}
          {{- end }}
{{- end }}
