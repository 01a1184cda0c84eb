# DeepSeek-V3 in FP8 on six hosts with eight H100s and InfiniBand each. It needs the LeaderWorkerSet controller.
# It has not run on such hosts. By kvrelay's sizing, a decode GPU has KV for about 160,000 tokens, or for twice as many
# without the MTP layer, which KVRELAY_DRAFT_MTP=none in `pod.env` of both pools leaves out.
model:
  name: /models/DeepSeek-V3 # 690 GB, which every pod reads
  servedName: deepseek
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true} # ReadOnlyMany

transfer:
  backend: mooncake
  protocol: rdma
  hostNetwork: true
  rdma:
    resources: {rdma/rdma_shared_device_a: 1} # as your RDMA device plugin names it
    ipcLock: true

networkPolicy:
  enabled: false # none applies on the host's network: firewall the hosts

prefill: # a pipeline stage on each host, so only activations cross the network
  tp: 8
  pp: 2
  hosts: 2
  gpus: 8
  sharedMemory: 32Gi
  startupSeconds: 3600
  surge: false # it would take as many hosts again
  pod: &pod
    resources:
      requests: {cpu: 64, memory: 512Gi}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists}

decode: # each GPU has its own sequences, 8 of a layer's 256 experts, and a copy of a hot one
  dp: 32
  hosts: 4
  gpus: 8
  sharedMemory: 32Gi
  startupSeconds: 3600
  surge: false
  flags:
    max-sequences: 128 # of each GPU
    spare-experts: 32
    step-tokens: 2048
  pod: *pod

logFormat: json
