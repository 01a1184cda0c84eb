# Two models for several teams, behind a Gateway, with TLS throughout, and scaled by KEDA.
models:
  - name: Qwen/Qwen3-8B
    servedName: qwen
    decode:
      replicas: 2
      autoscaling: {enabled: true, maxReplicas: 8}
  - name: Qwen/Qwen3-Embedding-0.6B
    servedName: embed
    prefill: {replicas: 0}

keys:
  tenantsSecret: tenants # kubectl create secret generic tenants --from-file=tenants.yaml

serviceAccount:
  create: true

router:
  tls: {secret: llm-tls} # for llm.example.com
  flags:
    allowed-origins: https://chat.example.com

bootstrap:
  tls: {secret: bootstrap-tls} # for RELEASE-bootstrap

prefill:
  pod: &pod
    labels: {team: platform}
    runtimeClassName: nvidia
    resources:
      requests: {cpu: 4, memory: 24Gi}

decode:
  pod: *pod

httpRoute:
  enabled: true
  parentRefs: [{name: public, namespace: gateways}]
  hostnames: [llm.example.com]

keda:
  enabled: true
  prometheusUrl: http://prometheus-operated.monitoring:9090

monitoring:
  serviceMonitor: true

networkPolicy:
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
