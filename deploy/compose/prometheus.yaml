global: {scrape_interval: 5s, evaluation_interval: 15s}
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: lockstep # The alerts look at jobs whose name starts so.
    static_configs:
      - targets: [coordinator:7071]
