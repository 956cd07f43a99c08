global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

# See ../alertmanager.
alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  # The whole fleet, through the dashboard.
  - job_name: shout-dashboard
    # Save what `shout-detector accounts token prometheus` prints in this file, and remove the "# " below.
    # authorization: {credentials_file: /etc/prometheus/shout-token}
    # scheme: https
    static_configs:
      - targets: ["127.0.0.1:8080"]
  # Boxes that can be reached, as on a bench or in a depot. Remove it on shore.
  - job_name: shout-detector
    static_configs:
      - targets: ["127.0.0.1:9464"]
