groups:
  - name: slacktide
    rules:
      - alert: SlacktideHasNoLeader
        # A server that stands by does not listen, so `up` would be 0 for it too.
        expr: absent(slacktide_leader)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No server answers. Tasks freeze when their nodes' leases end.

      - alert: SlacktideJournalFails
        expr: increase(slacktide_journal_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The journal refuses writes. See the server's log and its disk.

      - alert: SlacktideCommitsAreSlow
        expr: histogram_quantile(0.9, rate(slacktide_commit_duration_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One commit in ten takes over half a second, and every launch waits for one.

      - alert: SlacktideNodesAreUnwell
        expr: |
          sum without (state) (slacktide_nodes{state=~"silent|quarantined"})
            > 0.1 * sum without (state) (slacktide_nodes{state!="lost"})
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the nodes are silent or quarantined. See `slacktide nodes`.

      - alert: SlacktideQueueIsStuck
        expr: |
          slacktide_queue_longest_wait_seconds > 3600
            and slacktide_queue_used_cores < 0.5 * slacktide_queue_guaranteed_cores
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A job has waited an hour in {{ $labels.queue }}, which is half idle. Ask `slacktide why`.

      - alert: SlacktideWastesWork
        expr: |
          sum without (queue, outcome) (increase(slacktide_work_core_seconds_total{outcome="wasted"}[6h]))
            > 0.2 * sum without (queue, outcome) (increase(slacktide_work_core_seconds_total[6h]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of recent work was thrown away. See slacktide_requeues_total for why.
