# A trial without a GPU: SmolLM2-135M-Instruct on about three cores and 5 GiB.
router:
  replicas: 1

prefill: &pool
  gpus: 0
  flags:
    threads: 1 # without a CPU limit, a node counts its host's cores
  pod:
    resources:
      requests: {cpu: 1, memory: 2Gi}

decode: *pool
