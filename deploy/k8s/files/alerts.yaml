# Prometheus rules for kvrelay; docs/guides/monitoring.md has the remedies. Each `namespace` counts as one cluster, and
# so do all series without that label.
groups:
  - name: kvrelay
    rules:
      # A pause, an update or a release is what the operator has asked for.
      - alert: KvrelayNoDecodeNode
        expr: sum without (state) (kvrelay_nodes{role="decode", state=~"ready|paused|updating|released"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Router {{ $labels.instance }} has no ready decode node, so it answers 503."

      # Without a router, most other rules have no series to fire on.
      - alert: KvrelayNoRouter
        expr: group by (namespace) (kvrelay_directory_ready) unless group by (namespace) (kvrelay_nodes)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A bootstrap server is up, but no router can be scraped.

      - alert: KvrelayRequestsFailing
        expr: |
          sum by (namespace) (rate(kvrelay_num_requests_total{status=~"5.."}[5m]))
            / sum by (namespace) (rate(kvrelay_num_requests_total[5m])) > 0.01
        for: 6m # longer than the window, so that one burst is not enough
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail. The routers log why."

      - alert: KvrelayOverloaded
        expr: |
          sum by (namespace) (rate(kvrelay_num_requests_total{status="429"}[5m]))
            / sum by (namespace) (rate(kvrelay_num_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get 429. Add nodes where the queue is."

      # A colocated cluster has one role, and is meant to have no pairs.
      - alert: KvrelayNodeUnpaired
        expr: |
          max by (namespace, node, role) (kvrelay_partners) == 0
            and on (namespace) count by (namespace) (count by (namespace, role) (kvrelay_partners)) == 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} pairs with no node of the other role. Its log names the fields that differ."

      # After an hour, the cluster is taken to be colocated on purpose.
      - alert: KvrelayPrefillNodesGone
        expr: |
          max by (namespace) (kvrelay_nodes{role="prefill", state=~"ready|paused|updating|released"}) == 0
            and max by (namespace) (max_over_time(kvrelay_nodes{role="prefill", state="ready"}[1h])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No prefill node is left, so long prompts stall the decode nodes' streams.

      - alert: KvrelaySustainedFallback
        expr: |
          (
            sum by (namespace) (rate(kvrelay_fallbacks_total[5m]))
              + sum by (namespace) (rate(kvrelay_local_retries_total[5m]) + rate(kvrelay_rested_total[5m]))
          ) / sum by (namespace) (rate(kvrelay_per_stage_req_latency_seconds_count{stage="queue"}[5m])) > 0.05
            and max by (namespace) (kvrelay_nodes{role="prefill", state="ready"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Decode nodes compute {{ $value | humanizePercentage }} of the prompts, as hand-offs do not work."

      - alert: KvrelayTransfersFailing
        expr: |
          max by (namespace, node) (
            rate(kvrelay_num_transfer_failed_reqs_total[5m])
              / (rate(kvrelay_num_transfer_failed_reqs_total[5m]) + rate(kvrelay_kv_transfer_latency_ms_count[5m]))
          ) > 0.05
        for: 6m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the hand-offs to {{ $labels.node }} fail. Run kvrelay doctor."

      - alert: KvrelayQuarantineStuck
        expr: max by (namespace, node) (kvrelay_pages{state="quarantined"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} keeps pages in quarantine. Look for a prefill node that is frozen or cut off."

      - alert: KvrelayNodeLost
        expr: max by (namespace, role) (kvrelay_nodes{state="lost"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.role }} node is in the directory, but does not answer a router."

      - alert: KvrelayNodeOutOfService
        expr: max by (namespace, role) (kvrelay_nodes{state="out_of_service"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.role }} node lacks the cluster's weights, and gets no work. /cluster says which and why."

      # The second half is for a bootstrap server that cannot be scraped at all.
      - alert: KvrelayDirectoryAway
        expr: |
          max by (namespace) (kvrelay_directory_ready) == 0
            or (
              max by (namespace) (max_over_time(kvrelay_directory_ready[1h]))
                unless max by (namespace) (kvrelay_directory_ready)
            )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The bootstrap server or its etcd is away. Serving goes on, but no node can join.

      - alert: KvrelayFaultInjectionOn
        expr: max by (namespace, node, faults) (kvrelay_fault_injection) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} injects faults: {{ $labels.faults }}."
