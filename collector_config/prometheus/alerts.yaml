# Example alert rules for the metrics of `trajeval serve`. List this file under `rule_files` in prometheus.yml, and
# scrape the receiver's HTTP port as the job `trajeval`. The thresholds are a start: set them from your own traffic.
groups:
  - name: trajeval-agents
    rules:
      - alert: AgentRunsFailing
        expr: |
          sum by (service) (increase(trajeval_verdicts_total{outcome="fail"}[30m]))
            / sum by (service) (increase(trajeval_verdicts_total{outcome!="not_evaluated"}[30m])) > 0.2
          and sum by (service) (increase(trajeval_verdicts_total{outcome="fail"}[30m])) >= 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of the runs of {{ $labels.service }} are failing.

      # A series appears with its first count, which increase() cannot see. The second half catches that one.
      - alert: AgentBrokePolicy
        expr: |
          sum by (service) (increase(trajeval_violating_runs_total[10m])) > 0
          or sum by (service) (trajeval_violating_runs_total unless trajeval_violating_runs_total offset 10m)
        labels: {severity: critical}
        annotations:
          summary: A run of {{ $labels.service }} broke a rule of the policy.

      - alert: AgentRunsNotEvaluated
        expr: |
          sum by (service) (increase(trajeval_verdicts_total{outcome="not_evaluated"}[30m]))
            / sum by (service) (increase(trajeval_verdicts_total[30m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the runs of {{ $labels.service }} cannot be evaluated, so failures may go unseen.

  - name: trajeval-receiver
    rules:
      - alert: TrajevalDown
        expr: up{job="trajeval"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The receiver at {{ $labels.instance }} does not answer.

      - alert: TrajevalSpansDelayed
        expr: trajeval_queue_age_seconds{queue="traces"} > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Spans have waited over five minutes for the backend.

      - alert: TrajevalSpoolFull
        expr: increase(trajeval_refused_requests_total{reason="spool"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The spool is full or cannot be written, so senders are told to retry.

      - alert: TrajevalSpendCapReached
        expr: increase(trajeval_judgements_total{status="spend_refused"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The daily cap is spent, so runs get no model's verdict until midnight UTC.

      - alert: TrajevalDeliveriesLost
        expr: increase(trajeval_deliveries_total{result="lost"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Deliveries to {{ $labels.destination }} were given up. The receiver's log says why.
