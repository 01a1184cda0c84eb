{{- with merge (dict "part" "bootstrap") . }}
{{- $etcd := .Values.bootstrap.etcd }}
apiVersion: v1
kind: Service
metadata:
  {{- /* A Service cannot become headless, so the replicas' has another name. */}}
  {{- include "kvrelay.metadata" (merge (dict "part" (empty $etcd.urls | ternary "bootstrap" "bootstraps")) $) | nindent 2 }}
spec:
  {{- if $etcd.urls }}
  clusterIP: None
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "kvrelay.selector" . | nindent 4 }}
  ports:
    - {name: {{ include "kvrelay.scheme" . }}, port: 8998, targetPort: http}
---
apiVersion: apps/v1
kind: {{ if $etcd.urls }}StatefulSet{{ else }}Deployment{{ end }}
metadata:
  {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.bootstrap.replicas }}
  {{- if $etcd.urls }}
  serviceName: {{ .Release.Name }}-bootstraps
  podManagementPolicy: Parallel
  minReadySeconds: {{ .Values.minReadySeconds }}
  {{- else }}
  {{- /* Two directories in memory would split the cluster, while it serves on without any. */}}
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels:
      {{- include "kvrelay.selector" . | nindent 6 }}
  template:
    metadata:
      {{- include "kvrelay.podMetadata" . | nindent 6 }}
    spec:
      {{- include "kvrelay.podSpec" . | nindent 6 }}
      {{- include "kvrelay.spread" . | nindent 6 }}
      {{- include "kvrelay.initContainers" . | indent 6 }}
      containers:
        - name: bootstrap
          {{- include "kvrelay.container" . | nindent 10 }}
          command: [kvrelay, bootstrap]
          args:
            - --port=8998
            {{- if $etcd.urls }}
            - {{ join "," $etcd.urls | printf "--etcd=%s" | quote }}
            - --etcd-prefix={{ $etcd.prefix | default (printf "/kvrelay/%s/%s" .Release.Namespace .Release.Name) }}
            {{- end }}
            {{- if .Values.bootstrap.volume }}
            - --state-file=/state/desired-state.jsonl
            {{- end }}
            {{- if $etcd.caSecret }}
            - --etcd-ca=/etcd/ca/ca.crt
            {{- end }}
            {{- if $etcd.clientSecret }}
            - --etcd-cert=/etcd/client/tls.crt
            - --etcd-key=/etcd/client/tls.key
            {{- end }}
            {{- include "kvrelay.securityFlags" . | indent 12 }}
          env:
            {{- include "kvrelay.env" . | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: 8998}
          {{- include "kvrelay.probes" (list . "/health" 120) | nindent 10 }}
          resources: {{ toJson (.Values.bootstrap.pod).resources }}
          volumeMounts:
            {{- include "kvrelay.volumeMounts" . | nindent 12 }}
            {{- if .Values.bootstrap.volume }}
            - {name: state, mountPath: /state}
            {{- end }}
            {{- if $etcd.caSecret }}
            - {name: etcd-ca, mountPath: /etcd/ca}
            {{- end }}
            {{- if $etcd.clientSecret }}
            - {name: etcd-client, mountPath: /etcd/client}
            {{- end }}
      volumes:
        {{- include "kvrelay.volumes" . | nindent 8 }}
        {{- with .Values.bootstrap.volume }}
        - {{ merge (dict "name" "state") . | toJson }}
        {{- end }}
        {{- with $etcd.caSecret }}
        - {name: etcd-ca, secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}
        {{- end }}
        {{- with $etcd.clientSecret }}
        - {name: etcd-client, secret: {secretName: {{ quote . }}}}
        {{- end }}
{{- end }}
