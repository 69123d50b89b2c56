# Prometheus alert rules for shaper. ShaperDown expects the scrape job to be named "shaper".
groups:
  - name: shaper
    rules:
      - alert: ShaperDown
        expr: up{job="shaper"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "shaper serve on {{ $labels.instance }} does not answer"
          description: "The limits stay in force, but gauges stand still and new interfaces get no rules."

      - alert: ShaperLimitsDamaged
        expr: shaper_problems > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Something removed part of the limits on {{ $labels.interface }} of {{ $labels.instance }}"
          description: "`shaper stats` says what is missing, and `shaper upgrade` puts it back."

      - alert: ShaperConfigNotInForce
        expr: shaper_config_last_reload_successful == 0 or shaper_config_failed_interfaces > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The rule file of {{ $labels.instance }} is not in force"
          description: "The earlier rules still are. `journalctl -u shaper` gives the cause."

      - alert: ShaperRuleDropsMost
        expr: |
          rate(shaper_rule_dropped_packets_total[5m]) > rate(shaper_rule_passed_packets_total[5m])
          and rate(shaper_rule_dropped_packets_total[5m]) > 100
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Rule {{ $labels.rule }} on {{ $labels.interface }} of {{ $labels.instance }} drops most of its traffic"
          description: "Either an attack is being held off or the limit is too low. `shaper flows` shows who is limited."

      - alert: ShaperKeyFlood
        expr: shaper_flow_table_flooded == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "A flood of new sources on {{ $labels.interface }} of {{ $labels.instance }}"
          description: "Keys with no bucket meet only the shared limits. Make sure that a `per = \"total\"` rule covers them."

      - alert: ShaperFlowTableFull
        expr: |
          shaper_flow_table_keys / shaper_flow_table_capacity > 0.9
          and on (instance, interface) rate(shaper_rule_untracked_packets_total[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The flow table on {{ $labels.interface }} of {{ $labels.instance }} is too small"
          description: "It is full, and keys go without a bucket. Raise `max-flows`."

      - alert: ShaperGaugeStale
        expr: shaper_rule_reading_age_seconds > 10 and shaper_rule_enabled == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The gauge of rule {{ $labels.rule }} on {{ $labels.instance }} cannot be read"
          description: "The rule keeps its last rate. `journalctl -u shaper` gives the cause."
