# promtool test rules alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a busy and healthy cluster raises none
    interval: 1m
    input_series:
      - {series: slacktide_leader, values: 1x60}
      - {series: slacktide_journal_failures_total, values: 3x60}
      - {series: 'slacktide_commit_duration_seconds_bucket{le="0.5"}', values: 0+99x60}
      - {series: 'slacktide_commit_duration_seconds_bucket{le="1.0"}', values: 0+100x60}
      - {series: 'slacktide_commit_duration_seconds_bucket{le="+Inf"}', values: 0+100x60}
      - {series: 'slacktide_nodes{state="ready"}', values: 19x60}
      - {series: 'slacktide_nodes{state="silent"}', values: 1x60}
      - {series: 'slacktide_queue_longest_wait_seconds{queue="long"}', values: 7200x60}
      - {series: 'slacktide_queue_used_cores{queue="long"}', values: 8x60}
      - {series: 'slacktide_queue_guaranteed_cores{queue="long"}', values: 8x60}
      - {series: 'slacktide_work_core_seconds_total{outcome="useful"}', values: 0+90x60}
      - {series: 'slacktide_work_core_seconds_total{outcome="wasted"}', values: 0+10x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 50m, exp_samples: []}

  - name: a cluster in trouble raises each
    interval: 1m
    input_series:
      - {series: slacktide_journal_failures_total, values: 0+1x60}
      - {series: 'slacktide_commit_duration_seconds_bucket{le="0.5"}', values: 0+50x60}
      - {series: 'slacktide_commit_duration_seconds_bucket{le="1.0"}', values: 0+100x60}
      - {series: 'slacktide_commit_duration_seconds_bucket{le="+Inf"}', values: 0+100x60}
      - {series: 'slacktide_nodes{state="ready"}', values: 8x60}
      - {series: 'slacktide_nodes{state="silent"}', values: 2x60}
      - {series: 'slacktide_nodes{state="lost"}', values: 50x60}
      - {series: 'slacktide_queue_longest_wait_seconds{queue="long"}', values: 7200x60}
      - {series: 'slacktide_queue_used_cores{queue="long"}', values: 1x60}
      - {series: 'slacktide_queue_guaranteed_cores{queue="long"}', values: 8x60}
      - {series: 'slacktide_work_core_seconds_total{outcome="useful"}', values: 0+70x60}
      - {series: 'slacktide_work_core_seconds_total{outcome="wasted"}', values: 0+30x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="SlacktideHasNoLeader"}', value: 1}
          - {labels: '{alertname="SlacktideJournalFails"}', value: 1}
          - {labels: '{alertname="SlacktideCommitsAreSlow"}', value: 1}
          - {labels: '{alertname="SlacktideNodesAreUnwell"}', value: 1}
          - {labels: '{alertname="SlacktideQueueIsStuck"}', value: 1}
          - {labels: '{alertname="SlacktideWastesWork"}', value: 1}
