"""What a router tells of its requests: timings, metrics, logs, dumps and traces."""
