# docs/guides/deploying.md is the guide, and examples/ has five whole deployments.

images:
  router: "" # also for bootstrap servers. Default: kvrelay-router:VERSION
  node: "" # Default: kvrelay-node:VERSION
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

model:
  # On the hub, as modelscope:NAME, or a folder under /models.
  name: "" # Default: HuggingFaceTB/SmolLM2-135M-Instruct, unless `models` lists any
  revision: "" # a branch, tag or commit on the hub. Default: the latest
  servedName: "" # what clients call it, which should outlast a change of weights. Default: `name`
  volume: {} # any volume source, mounted at /models. Without one, each new pod downloads the model
  tokenSecret: "" # a Secret whose `token` opens the hub
  dtype: auto
  quantization: auto # FP8 if the checkpoint is. Or fp8, or none
  kvDtype: auto # or fp8
  pageSize: 16
  loadFormat: safetensors
  weightsRoot: "" # the folder under /models, or the URL, within which weights are updated from disk and saved

# More models behind the same routers, each with its own pools. An entry needs `name` and `servedName`, and may have its
# own `revision`, `adapters` and `routerFlags`. It may also override dtype, quantization, kvDtype, pageSize, loadFormat
# and weightsRoot of `model`, and `nodes`, and anything in `prefill` and `decode`.
models: []

adapters: # LoRA, on both pools of `model`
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
  existingSecret: "" # with cluster-secret, admin-key, api-key and, for tenants, metrics-key. Default: random ones
  requireApiKey: true
  tenantsSecret: "" # a Secret whose tenants.yaml replaces api-key. `helm test` uses its test-key, if it has one
  allowBearerToken: auto # true in an upgrade that finds pods of the last release. `helm template` cannot look for them

serviceAccount: # for every pod that has no `pod.serviceAccountName`
  name: "" # Default: the namespace's, or with `create` the release's name
  create: false
  annotations: {}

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
  tls:
    secret: "" # with tls.crt and tls.key. Routers then serve only HTTPS
  flags: {} # of `kvrelay router`, as in {max-requests: 1024}
  # Every component's `pod` takes resources, env, labels, annotations, nodeSelector, tolerations, affinity,
  # priorityClassName, serviceAccountName, runtimeClassName, schedulerName, volumes, volumeMounts and initContainers.
  pod:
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
  tls:
    secret: "" # with tls.crt, tls.key and ca.crt
    prepare: false # for one upgrade before TLS is turned on or off: the server has none, and its clients try both
  pod:
    resources:
      requests: {cpu: 100m, memory: 128Mi}

# This many nodes, among which the routers choose the roles. They replace both pools, and have the settings of `decode`.
nodes: 0

prefill:
  replicas: 1 # 0 is the colocated baseline
  tp: 1 # a node has tp * dp * pp ranks
  dp: 1 # data-parallel attention, with the experts divided among all ranks
  pp: 1 # pipeline stages
  hosts: 1 # the pods of one node. More need the LeaderWorkerSet controller
  rendezvousPort: 29500 # on which they meet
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
  dp: 1
  pp: 1
  hosts: 1
  rendezvousPort: 29501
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
  flags: {} # of `kvrelay decode`, as in {target-itl: 30}
  pod: {}

keda: # scales the pools that have `autoscaling`, and needs no metrics adapter
  enabled: false
  prometheusUrl: "" # of the Prometheus that follows monitoring.serviceMonitor
  authentication: "" # a TriggerAuthentication for it
  authModes: "" # with that, as in bearer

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
  paths: # also of httpRoute. Not /, which would expose /metrics and /flush_cache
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
  annotations: {} # over the chart's, which lift nginx's limits on a body's size and a reply's time

httpRoute: # of the Gateway API
  enabled: false
  parentRefs: []
  hostnames: [] # with router.tls, the first is the name that the gateway expects in the certificate
  timeout: 0s # for a whole reply. 0s is none
  caConfigMap: "" # with router.tls: a ConfigMap whose ca.crt vouches for it. Default: the system's authorities
  inferencePool: "" # an InferencePool that selects the routers, in place of their Service
  annotations: {}

logFormat: text # or json

monitoring:
  serviceMonitor: false
  alerts: false # a PrometheusRule
  dashboard: false # a ConfigMap for Grafana's sidecar
  interval: 15s
  labels: {} # by which your Prometheus selects these
