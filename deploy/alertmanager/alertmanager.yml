# An example for the rules in ../prometheus. Put your own receivers in place of the two webhooks.
# A single Alertmanager needs no cluster port: start it with --cluster.listen-address="".
route:
  receiver: maintenance
  group_by: [alertname]
  routes:
    - matchers: ['alertname = "AlarmUnattended"']
      receiver: guards
      # Each incident is its own group, so it is sent at once, and a paging service does not merge it with another.
      group_by: [alertname, instance, train, carriage, incident]
      group_wait: 0s
      # Below dashboard.escalate_after_s, so that an incident that escalates again is sent again.
      group_interval: 10s
      repeat_interval: 10m

receivers:
  - name: guards
    webhook_configs:
      # An alert also resolves when Prometheus cannot reach the dashboard, which does not mean that anyone has taken it.
      - {url: "http://127.0.0.1:5001/guards", send_resolved: false}
  - name: maintenance
    webhook_configs:
      - {url: "http://127.0.0.1:5001/maintenance"}
