# promtool test rules rules.test.yml
rule_files: [rules.yml]
tests:
  - name: a calm fleet, with a tunnel and a parked train, raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="shout-dashboard"}', values: 1x40}
      - {series: shout_fleet_broker_connected, values: 1x40}
      - {series: shout_fleet_escalated_alarms, values: 0x40}
      - {series: shout_fleet_alerts_missing, values: 0x10 7x5 0x25}
      - {series: shout_fleet_alerts_lost_total, values: 2x40}
      - {series: shout_fleet_duplicate_carriages, values: 0x40}
      - {series: shout_fleet_clock_wrong, values: 0x40}
      - {series: shout_fleet_expiring_credentials, values: 0x40}
      - {series: shout_fleet_publish_denied, values: 0x20 1 0x19}
      - {series: 'shout_fleet_notification_target_up{target="guards"}', values: 1x20 0 1x19}
      - {series: 'shout_fleet_carriages{health="online"}', values: 2x40}
      - {series: 'shout_fleet_carriage_health{train="T1",carriage="1",health="online"}', values: 1x40}
      - {series: 'shout_fleet_carriage_health{train="T1",carriage="2",health="silent"}', values: _x30 1x5 stale}
      - {series: 'shout_fleet_carriage_health{train="T2",carriage="1",health="lost"}', values: 1x40}
      - {series: 'shout_fleet_messages_skipped_total{reason="malformed"}', values: 3x40}
      - {series: 'shout_fleet_internal_errors_total{entry_point="mqtt_message"}', values: 3x40}
      - {series: shout_detector_audio_heard_seconds_total, values: 0+120x40}
      - {series: 'shout_detector_level_dbfs{microphone="a"}', values: -40x40}
      - {series: 'shout_detector_level_dbfs{microphone="b"}', values: -40x40}
      - {series: 'shout_detector_microphone_up{microphone="a"}', values: 1x40}
      - {series: 'shout_detector_microphone_up{microphone="b"}', values: 1x20 0 1x19}
      - {series: shout_detector_messages_lost_total, values: 0x40}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[40m])', eval_time: 40m, exp_samples: []}
  - name: each fault raises its own alert
    interval: 1m
    input_series:
      - {series: shout_fleet_broker_connected, values: 0x40}
      - {series: shout_fleet_escalated_alarms, values: 1x40}
      - {series: shout_fleet_alerts_missing, values: 7x40}
      - {series: shout_fleet_alerts_lost_total, values: 0x35 4x5}
      - {series: shout_fleet_duplicate_carriages, values: 1x40}
      - {series: shout_fleet_clock_wrong, values: 1x40}
      - {series: shout_fleet_expiring_credentials, values: 2x40}
      - {series: shout_fleet_publish_denied, values: 1x40}
      - {series: 'shout_fleet_notification_target_up{target="guards"}', values: 0x40}
      - {series: 'shout_fleet_carriages{health="online"}', values: 0x40}
      - {series: 'shout_fleet_carriage_health{train="T1",carriage="1",health="deaf"}', values: 1x40}
      - {series: 'shout_fleet_carriage_health{train="T1",carriage="2",health="silent"}', values: 1x33 stale}
      - {series: 'shout_fleet_carriage_health{train="T1",carriage="2",health="lost"}', values: _x34 1x6}
      - {series: 'shout_fleet_carriage_health{train="T1",carriage="3",health="degraded"}', values: 1x40}
      - {series: 'shout_fleet_messages_skipped_total{reason="malformed"}', values: 0+1x40}
      - {series: 'shout_fleet_internal_errors_total{entry_point="mqtt_message"}', values: 0+1x40}
      - {series: shout_detector_audio_heard_seconds_total, values: 0+60x20 1200x20}
      - {series: 'shout_detector_level_dbfs{microphone="a"}', values: -40x40}
      - {series: shout_detector_messages_lost_total, values: 0x35 4x5}
    promql_expr_test:
      - expr: count by (alertname, carriage) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="DashboardBlind"}', value: 1}
          - {labels: '{alertname="AlarmUnattended"}', value: 1}
          - {labels: '{alertname="DashboardPublishDenied"}', value: 1}
          - {labels: '{alertname="NotificationTargetFailing"}', value: 1}
          - {labels: '{alertname="AlertsLost"}', value: 1}
          - {labels: '{alertname="AlertsMissing"}', value: 1}
          - {labels: '{alertname="DuplicateCarriage"}', value: 1}
          - {labels: '{alertname="DashboardClockWrong"}', value: 1}
          - {labels: '{alertname="CredentialsExpiring"}', value: 1}
          - {labels: '{alertname="CarriageDeaf",carriage="1"}', value: 1}
          - {labels: '{alertname="CarriageGone",carriage="2"}', value: 1}
          - {labels: '{alertname="CarriageDegraded",carriage="3"}', value: 1}
          - {labels: '{alertname="FleetSilent"}', value: 1}
          - {labels: '{alertname="MessagesSkipped"}', value: 1}
          - {labels: '{alertname="DashboardInternalErrors"}', value: 1}
          - {labels: '{alertname="BoxNotHearing"}', value: 1}
          - {labels: '{alertname="BoxLosesAlerts"}', value: 1}
  - name: each unattended incident raises its own alert, and an older dashboard raises one for all
    interval: 1m
    input_series:
      - {series: 'shout_fleet_escalated_alarms{instance="new"}', values: 1x4 2x4 0}
      - {series: 'shout_fleet_escalated_incident{instance="new",train="T1",carriage="2",incident="7"}', values: 1x9 stale}
      - {series: 'shout_fleet_escalated_incident{instance="new",train="T1",carriage="2",incident="8"}', values: _x5 1x4 stale}
      - {series: 'shout_fleet_escalated_alarms{instance="old"}', values: 0x9 3}
    alert_rule_test:
      - alertname: AlarmUnattended
        eval_time: 1m
        exp_alerts:
          - &first
            exp_labels: {severity: critical, instance: new, train: T1, carriage: "2", incident: "7"}
            exp_annotations: {summary: "Train T1, carriage 2: nobody has taken incident 7 in time"}
      - alertname: AlarmUnattended
        eval_time: 5m
        exp_alerts:
          - *first
          - exp_labels: {severity: critical, instance: new, train: T1, carriage: "2", incident: "8"}
            exp_annotations: {summary: "Train T1, carriage 2: nobody has taken incident 8 in time"}
      - alertname: AlarmUnattended
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: old}
            exp_annotations: {summary: Nobody has taken an incident in time}
  - name: a box is not hearing if three of four microphones stall, or if one delivers only silence
    interval: 1m
    input_series:
      - {series: 'shout_detector_audio_heard_seconds_total{instance="stalled"}', values: 0+240x5 1260+60x10}
      - {series: 'shout_detector_level_dbfs{instance="stalled",microphone="a"}', values: -40x16}
      - {series: 'shout_detector_level_dbfs{instance="stalled",microphone="b"}', values: -40x16}
      - {series: 'shout_detector_level_dbfs{instance="stalled",microphone="c"}', values: -40x16}
      - {series: 'shout_detector_level_dbfs{instance="stalled",microphone="d"}', values: -40x16}
      - {series: 'shout_detector_audio_heard_seconds_total{instance="silent"}', values: 0+120x16}
      - {series: 'shout_detector_level_dbfs{instance="silent",microphone="a"}', values: -40x16}
      - {series: 'shout_detector_level_dbfs{instance="silent",microphone="b"}', values: -40x16}
      - {series: 'shout_detector_microphone_up{instance="silent",microphone="a"}', values: 1x16}
      - {series: 'shout_detector_microphone_up{instance="silent",microphone="b"}', values: 1x5 0x10}
    promql_expr_test:
      - {expr: 'ALERTS', eval_time: 5m, exp_samples: []}
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="BoxNotHearing",instance="stalled"}', value: 1}
          - {labels: '{alertname="BoxNotHearing",instance="silent"}', value: 1}
