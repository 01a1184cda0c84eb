# Several hosts with eight GPUs and InfiniBand each, an etcd, and the Prometheus operator.
model:
  name: meta-llama/Llama-3.3-70B-Instruct
  servedName: llama
  tokenSecret: hub-token
  volume:
    persistentVolumeClaim: {claimName: models} # ReadWriteMany

transfer:
  backend: mooncake
  protocol: rdma
  hostNetwork: true
  rdma:
    resources: {rdma/rdma_shared_device_a: 1} # as your RDMA device plugin names it
    ipcLock: true

storage:
  disk:
    gib: 1000
    volume:
      hostPath: {path: /mnt/nvme/kvrelay, type: Directory} # user 10001 must be able to write it

networkPolicy:
  enabled: false # none applies on the host's network: firewall the hosts

router:
  replicas: 3

bootstrap:
  replicas: 2
  etcd:
    urls: [https://etcd-0.etcd:2379, https://etcd-1.etcd:2379, https://etcd-2.etcd:2379]
    caSecret: etcd-client
    clientSecret: etcd-client

prefill:
  replicas: 2
  tp: 4
  gpus: 4
  sharedMemory: 8Gi
  autoscaling: {enabled: true, maxReplicas: 4}
  flags:
    host-cache-tokens: 200000 # 61 GiB of the pod's memory, with this model
  pod: &pod
    resources:
      requests: {cpu: 16, memory: 128Gi}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists}

decode:
  replicas: 2
  tp: 4
  gpus: 4
  sharedMemory: 8Gi
  autoscaling: {enabled: true, maxReplicas: 4}
  pod: *pod

ingress:
  enabled: true
  host: llm.example.com
  tlsSecret: llm-tls

logFormat: json

monitoring:
  serviceMonitor: true
  labels: {release: prometheus}
