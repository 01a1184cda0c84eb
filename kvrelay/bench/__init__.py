"""`kvrelay bench`: a load generator that reports TTFT, TPOT and goodput, and workloads with hardware limits."""
