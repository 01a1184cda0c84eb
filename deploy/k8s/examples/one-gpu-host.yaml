# One host with three GPUs, all in use. KV goes from pod to pod over TCP.
model:
  name: Qwen/Qwen3-8B
  servedName: qwen
  volume:
    persistentVolumeClaim: {claimName: models} # ReadWriteOnce will do on one host

prefill:
  replicas: 1
  surge: false # while it is replaced, the decode nodes compute their own prompts
  pod: &pod
    resources:
      requests: {cpu: 4, memory: 24Gi}

decode:
  replicas: 2
  surge: false # while one is replaced, the other serves
  pod: *pod
