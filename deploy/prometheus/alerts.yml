groups:
  - name: trunkline
    rules:
      - alert: TrunklineDown
        expr: up{job="trunkline"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The service does not respond
          description: Jobs fail after restart_timeout. Read journalctl -u trunkline.
      - alert: TrunklineUnhealthy
        expr: trunkline_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: An engine has failed, the journal cannot be written, or no RDMA port is usable
          description: Run trunkline check on the node.
      - alert: TrunklineRestarting
        expr: resets(trunkline_uptime_seconds[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: The service keeps restarting
          description: Read journalctl -u trunkline.
      - alert: TrunklinePeerUnreachable
        expr: trunkline_trunk_connecting > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The link from {{ $labels.instance }} to {{ $labels.peer }} is down"
          description: trunkline status gives the reason.
      - alert: TrunklineLinkDegraded
        expr: avg_over_time(trunkline_trunk_degraded[5m]) > 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The link from {{ $labels.instance }} to {{ $labels.peer }} loses packets or keeps failing"
          description: trunkline status --hosts shows both ends. If one node is in every such alert, look at its cable and port.
      - alert: TrunklineRailDegraded
        expr: avg_over_time(trunkline_rail_degraded[5m]) > 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rail }} of {{ $labels.instance }} has port errors or loses packets"
          description: trunkline status on the node has the figures. Look at the cable and the switch port.
      - alert: TrunklineLinksBreaking
        expr: increase(trunkline_link_breaks_total[10m]) > 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Links keep breaking
          description: trunkline top shows which. Look at the cables and the port counters.
      - alert: TrunklineFellBackToTcp
        expr: trunkline_trunks{transport="tcp"} > 0 and on (job, instance) trunkline_rdma_ports > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A node with RDMA uses TCP
          description: trunkline status gives the reason for each trunk.
      - alert: TrunklineRanksMissing
        expr: trunkline_job_missing_ranks > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: A job waits for ranks that have not started
          description: trunkline status --job names them.
      - alert: TrunklineReceiversNotReady
        expr: rate(trunkline_rdma_receiver_not_ready_total[5m]) > 100
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Packets find no receive buffer
          description: Raise memory_budget, or the counts in receive_queues.
      - alert: TrunklineCacheThrashing
        expr: >-
          rate(trunkline_rdma_cache_evictions_total[5m]) > 10
          and rate(trunkline_rdma_cache_misses_total[5m]) > rate(trunkline_rdma_cache_hits_total[5m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The registration cache is too small for its jobs
          description: Raise memory_budget.
      - alert: TrunklinePeersRefused
        expr: increase(trunkline_peer_connections_refused_total[10m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A connecting node has a different cluster key
          description: journalctl -u trunkline names its address. Give both nodes one key.
