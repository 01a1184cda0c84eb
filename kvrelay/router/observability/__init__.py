"""What the router records about its requests: latencies, metrics, logs, dumps and traces."""
