# Merge this into your own prometheus.yml. Each node needs metrics_listen = "[::]:9470", or its
# address on the management network.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: trunkline
    scrape_interval: 15s
    # Without it, series have no job_name or uid. As root on any node, run
    # `trunkline config --metrics-token`, and save the output where only Prometheus can read it.
    authorization:
      credentials_file: trunkline.token
    static_configs:
      - targets: ["node01:9470", "node02:9470"]
