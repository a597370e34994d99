# promtool test rules alerts.test.yml
# Each alert must fire for the node called bad, and not for the one called good.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - series: up{job="trunkline",instance="bad"}
        values: 0x30
      - series: up{job="trunkline",instance="good"}
        values: 1x30
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="TrunklineDown",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - series: trunkline_healthy{job="trunkline",instance="bad"}
        values: 0x30
      - series: trunkline_healthy{job="trunkline",instance="good"}
        values: 1x30
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="TrunklineUnhealthy",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - series: trunkline_uptime_seconds{job="trunkline",instance="bad"}
        values: 0 60 0 60 0 60 0 60 0 60 0 60 0 60 0 60 0 60 0 60 0 60 0 60 0 60 0 60 0 60
      - series: trunkline_uptime_seconds{job="trunkline",instance="good"}
        values: 0+60x10 0+60x20
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="TrunklineRestarting",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - series: trunkline_trunk_connecting{job="trunkline",peer="node07",instance="bad"}
        values: 1x30
      - series: trunkline_trunk_connecting{job="trunkline",peer="node07",instance="good"}
        values: 0x18 1x12
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="TrunklinePeerUnreachable",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - series: trunkline_link_breaks_total{job="trunkline",instance="bad"}
        values: 0+5x30
      - series: trunkline_link_breaks_total{job="trunkline",instance="good"}
        values: 0+1x30
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="TrunklineLinksBreaking",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - series: trunkline_trunks{job="trunkline",instance="bad",transport="tcp"}
        values: 2x30
      - series: trunkline_trunks{job="trunkline",instance="good",transport="tcp"}
        values: 2x30
      - series: trunkline_rdma_ports{job="trunkline",instance="bad"}
        values: 1x30
      - series: trunkline_rdma_ports{job="trunkline",instance="good"}
        values: 0x30
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="TrunklineFellBackToTcp",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - series: trunkline_job_missing_ranks{job="trunkline",instance="bad",job_name="solver",uid="1000"}
        values: 3x30
      - series: trunkline_job_missing_ranks{job="trunkline",instance="good",job_name="solver",uid="1000"}
        values: 3 3 0x28
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="TrunklineRanksMissing",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - series: trunkline_rdma_receiver_not_ready_total{job="trunkline",instance="bad"}
        values: 0+60000x30
      - series: trunkline_rdma_receiver_not_ready_total{job="trunkline",instance="good"}
        values: 0+60x30
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="TrunklineReceiversNotReady",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - series: trunkline_rdma_cache_evictions_total{job="trunkline",instance="bad"}
        values: 0+6000x30
      - series: trunkline_rdma_cache_evictions_total{job="trunkline",instance="good"}
        values: 0+6000x30
      - series: trunkline_rdma_cache_misses_total{job="trunkline",instance="bad"}
        values: 0+6000x30
      - series: trunkline_rdma_cache_misses_total{job="trunkline",instance="good"}
        values: 0+6000x30
      - series: trunkline_rdma_cache_hits_total{job="trunkline",instance="bad"}
        values: 0+60x30
      - series: trunkline_rdma_cache_hits_total{job="trunkline",instance="good"}
        values: 0+600000x30
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="TrunklineCacheThrashing",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - series: trunkline_peer_connections_refused_total{job="trunkline",instance="bad"}
        values: 0+1x30
      - series: trunkline_peer_connections_refused_total{job="trunkline",instance="good"}
        values: 3+0x30
      - series: trunkline_peer_connections_dropped_total{job="trunkline",instance="good"}
        values: 0+60x30
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="TrunklinePeersRefused",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - series: trunkline_trunk_degraded{job="trunkline",instance="bad",peer="node07",transport="tcp"}
        values: 1x17 0 1x12
      - series: trunkline_trunk_degraded{job="trunkline",instance="good",peer="node07",transport="tcp"}
        values: 0x17 1 0x12
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="TrunklineLinkDegraded",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
    alert_rule_test:
      - alertname: TrunklineLinkDegraded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: trunkline, instance: bad, peer: node07, transport: tcp}
            exp_annotations:
              summary: The link from bad to node07 loses packets or keeps failing
              description: trunkline status --hosts shows both ends. If one node is in every such alert, look at its cable and port.
  - interval: 1m
    input_series:
      - series: trunkline_rail_degraded{job="trunkline",instance="bad",rail="mlx5_0:1",transport="rdma"}
        values: 1x30
      - series: trunkline_rail_degraded{job="trunkline",instance="good",rail="mlx5_0:1",transport="rdma"}
        values: 0x17 1 0x12
    promql_expr_test:
      - expr: count by (instance, rail) (ALERTS{alertname="TrunklineRailDegraded",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad",rail="mlx5_0:1"}', value: 1}]
