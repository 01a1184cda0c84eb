# docs/guides/deploying.md is the guide, and examples/ has three whole deployments.

images:
  router: "" # also for bootstrap servers. Default: kvrelay-router:VERSION
  node: "" # Default: kvrelay-node:VERSION
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # on the hub, or a folder under /models
  servedName: "" # what clients call it, which should outlast a change of weights. Default: `name`
  volume: {} # any volume source, mounted at /models. Without one, each new pod downloads the model
  tokenSecret: "" # a Secret whose `token` opens the hub
  dtype: auto
  quantization: auto # FP8 if the checkpoint is. Or fp8, or none
  kvDtype: auto # or fp8
  pageSize: 16
  loadFormat: safetensors
  weightsRoot: "" # the folder under /models, or the URL, within which weights are updated from disk and saved

adapters: # LoRA, on both pools
  paths: {} # by name: on the hub, or a folder under /models
  max: 0 # room for this many. Default: none, or with `paths` at least 8
  maxRank: 0 # Default: 64
  root: "" # the folder under /models from which /load_lora_adapter may read

transfer:
  backend: nixl # or mooncake
  protocol: tcp # or rdma
  checksum: false
  hostNetwork: false # for the nodes. A host then holds at most one pod of each pool
  rdma:
    resources: {} # what gives a pod its adapters, as in {rdma/hca: 1}
    devices: "" # as --ib-device. Default: those nearest to each GPU
    ipcLock: false # lets a node pin more memory than the container runtime's limit

# The storage under each node's cache: a disk or a Mooncake Store. The tier in host memory is in each pool's `flags`.
storage:
  disk:
    gib: 0 # the most that the volume holds. 0 is no disk cache
    volume: {} # any volume source, which pods may share. Default: an emptyDir, which goes with its pod
  mooncake:
    master: "" # HOST:PORT of a master that you run
    gib: 4 # of its pod's memory, which each rank gives to the store

keys:
  existingSecret: "" # with cluster-secret, admin-key and api-key. Default: random ones, made once
  requireApiKey: true

# What is under way gets this long once its pod is told to stop. An idle pod stops at once.
# Keep it above your longest answer: after a change of weights, a stream has nowhere to move.
drainSeconds: 300
# A new pod is ready for this long before an old one goes, so that every router and Service has found it.
minReadySeconds: 10

router:
  replicas: 2
  host: 0.0.0.0 # "::" in an IPv6 cluster
  pauseSeconds: 10 # it listens for this long after its deletion, while Services and ingresses forget it
  otlpEndpoint: "" # where traces go
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  flags: {} # of `kvrelay router`, as in {max-requests: 1024}
  pod: # every component takes resources, env, annotations, nodeSelector, tolerations, affinity and priorityClassName
    resources:
      requests: {cpu: 500m, memory: 512Mi}

bootstrap:
  replicas: 1 # more need etcd
  volume: {} # without etcd: any volume source, on which the desired state outlasts the loss of all pods at once
  etcd:
    urls: [] # Default: the directory is in memory
    prefix: "" # Default: /kvrelay/NAMESPACE/RELEASE
    caSecret: "" # a Secret with ca.crt
    clientSecret: "" # a Secret with tls.crt and tls.key
    loginSecret: "" # a Secret with username and password
  pod:
    resources:
      requests: {cpu: 100m, memory: 128Mi}

prefill:
  replicas: 1 # 0 is the colocated baseline
  tp: 1
  gpus: 1 # for each pod. 0 runs on the CPU
  gpuResource: nvidia.com/gpu
  port: 8001 # for probes and metrics
  sharedMemory: 1Gi # /dev/shm, for NCCL and UCX
  startupSeconds: 1800 # to download and load the model
  surge: true # start a new pod before an old one stops, which takes spare GPUs
  autoscaling: # from `replicas` upward
    enabled: false
    maxReplicas: 4
    target: 8192 # prompt tokens that wait on each node
  flags: {} # of `kvrelay prefill`, as in {step-tokens: 16384}
  pod: {}

decode:
  replicas: 1
  tp: 1
  gpus: 1
  gpuResource: nvidia.com/gpu
  port: 8002
  sharedMemory: 1Gi
  startupSeconds: 1800
  surge: true
  autoscaling:
    enabled: false
    maxReplicas: 4
    target: 0.7 # the share of each node's KV pool that is in use
  flags: {}
  pod: {}

disruptionBudgets:
  enabled: true
  maxUnavailable: 1 # of each component

networkPolicy:
  enabled: true
  metricsFrom: [] # NetworkPolicy peers that may reach the HTTP ports of nodes and bootstrap servers
  trainersFrom: [] # those that may reach every port of the nodes, to form a group for weights

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  paths: # not /, which would expose /metrics and /flush_cache
    - /v1
    - /generate
    - /generate_from_file
    - /encode
    - /classify
    - /score
    - /rerank
    - /v2/rerank
    - /version
    - /open_session
    - /close_session
    - /abort_request
    - /tokenize
    - /detokenize
    - /parse_function_call
    - /separate_reasoning
    - /model_info
    - /get_model_info
    - /openapi.json
  annotations: {}

logFormat: text # or json

monitoring:
  serviceMonitor: false
  alerts: false # a PrometheusRule
  dashboard: false # a ConfigMap for Grafana's sidecar
  interval: 15s
  labels: {} # by which your Prometheus selects these
