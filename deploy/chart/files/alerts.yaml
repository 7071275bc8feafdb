# Prometheus rules. docs/runbook.md says what to do about each.
# Every alert keeps the label `namespace`, since Alertmanager routes by it.
# An external run, whose ranks are the user's own program, is one with no lockstep_checkpoint_step.
groups:
  - name: lockstep
    rules:
      # Every selector is a range, so the alert stays pending while the coordinator restarts.
      # An external run's coordinator may be installed long before its ranks are scheduled. So it is
      # left out until they have begun, or it has turned some away for want of the others.
      - alert: LockstepNoAppliedStep
        expr: |
          changes(lockstep_applied_timestamp_seconds{job=~"lockstep.*"}[5m]) == 0
            unless on (namespace, job) last_over_time(lockstep_state{job=~"lockstep.*", state=~"paused|done|stopped|diverged"}[5m]) == 1
            unless on (namespace, job) (
              max_over_time(lockstep_generation{job=~"lockstep.*"}[5m])
                + ignoring (kind) max_over_time(lockstep_events_total{job=~"lockstep.*", kind="loss"}[5m]) == 0
                unless on (namespace, job) last_over_time(lockstep_checkpoint_step{job=~"lockstep.*"}[5m])
            )
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.job }} has applied no step for 15 minutes"
          runbook: docs/runbook.md#lockstepnoappliedstep
      # The coordinator exits soon after the run's end, so this rule and the next use its last sample.
      - alert: LockstepDiverged
        expr: |
          last_over_time(lockstep_state{job=~"lockstep.*", state="diverged"}[6h]) == 1
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.job }} has diverged, and halted"
          runbook: docs/runbook.md#lockstepdiverged
      - alert: LockstepCoordinatorDown
        expr: |
          max by (namespace, job) (last_over_time(lockstep_step{job=~"lockstep.*"}[1d]))
            unless on (namespace, job) lockstep_step{job=~"lockstep.*"}
            unless on (namespace, job) last_over_time(lockstep_state{job=~"lockstep.*", state=~"done|stopped|diverged"}[1d]) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.job }} has had no coordinator for 5 minutes, and has not ended"
          runbook: docs/runbook.md#lockstepcoordinatordown
      # This alert has no series to take labels from, so it has those that its selector fixes.
      - alert: LockstepCoordinatorAbsent
        expr: |
          absent_over_time(lockstep_step{job=~"lockstep.*"}[1d])
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.job }} has never reported, or not for a day"
          runbook: docs/runbook.md#lockstepcoordinatorabsent
      # The second condition catches workers that die before any recovery is complete.
      - alert: LockstepRestartLoop
        expr: |
          sum by (namespace, job) (increase(lockstep_recoveries_total{job=~"lockstep.*", cause!~"drain|resume|job_changed|resize|rollback|second_opinion"}[30m])) >= 5
            or sum by (namespace, job) (delta(lockstep_generation{job=~"lockstep.*"}[30m]))
            - sum by (namespace, job) (increase(lockstep_recoveries_total{job=~"lockstep.*", cause=~"drain|resume|job_changed|resize|rollback|second_opinion"}[30m])) >= 5
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.job }} keeps losing processes"
          runbook: docs/runbook.md#locksteprestartloop
      # Only a run that has shrunk trains with too few workers. One that waits applies no step.
      # An external run has no worker at all between two of its programs.
      - alert: LockstepShrunk
        expr: |
          0 < lockstep_workers_connected{job=~"lockstep.*"} < lockstep_workers_needed{job=~"lockstep.*"}
            and on (namespace, job) changes(lockstep_applied_timestamp_seconds{job=~"lockstep.*"}[5m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.job }} is still training, but has been short of workers for 30 minutes"
          runbook: docs/runbook.md#lockstepshrunk
      # A rollback lowers the step, so the lowest step of the two hours must be past the checkpoint too.
      - alert: LockstepStaleCheckpoint
        expr: |
          lockstep_checkpoint_timestamp_seconds{job=~"lockstep.*"} < time() - 2 * 3600
            and on (namespace, job) changes(lockstep_checkpoint_timestamp_seconds{job=~"lockstep.*"}[2h]) == 0
            and on (namespace, job) lockstep_step{job=~"lockstep.*"} offset 2h > lockstep_checkpoint_step{job=~"lockstep.*"}
            and on (namespace, job) min_over_time(lockstep_step{job=~"lockstep.*"}[2h]) > lockstep_checkpoint_step{job=~"lockstep.*"}
            unless on (namespace, job) lockstep_state{job=~"lockstep.*", state=~"done|stopped|diverged"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.job }} has two hours of steps that no checkpoint holds"
          runbook: docs/runbook.md#lockstepstalecheckpoint
      - alert: LockstepHighSkipRate
        expr: |
          sum by (namespace, job) (increase(lockstep_steps_skipped_total{job=~"lockstep.*", reason!="no_tokens"}[15m])) > 10
            > 0.05 * sum by (namespace, job) (increase(lockstep_steps_applied_total{job=~"lockstep.*"}[15m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.job }} is skipping more than one step for every 20 that it applies"
          runbook: docs/runbook.md#lockstephighskiprate
      # A scale that starts too high falls as far, but to a healthy level.
      # An external program brings its own scale, such as 1 in bf16, so the one before it came is left out.
      - alert: LockstepCollapsingScale
        expr: |
          lockstep_loss_scale{job=~"lockstep.*"} < 128
            <= max_over_time(lockstep_loss_scale{job=~"lockstep.*"}[1h]) / 64
            unless on (namespace, job) (
              lockstep_loss_scale{job=~"lockstep.*"}
                > max_over_time((lockstep_loss_scale{job=~"lockstep.*"} and lockstep_generation{job=~"lockstep.*"} > 0)[1h:15s]) / 64
                unless on (namespace, job) lockstep_checkpoint_step{job=~"lockstep.*"}
            )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.job }} has a loss scale that is low, and fell 64-fold within an hour"
          runbook: docs/runbook.md#lockstepcollapsingscale
      # The ranks that a shrunk run lacks report 0, and must not lower the quartile.
      - alert: LockstepStraggler
        expr: |
          avg_over_time(lockstep_rank_compute_seconds{job=~"lockstep.*"}[5m])
            > on (namespace, job) group_left 1.3 * quantile by (namespace, job) (0.25, avg_over_time(lockstep_rank_compute_seconds{job=~"lockstep.*"}[5m]) > 0)
            and on (namespace, job) lockstep_state{job=~"lockstep.*", state="training"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.job }} is held up by rank {{ $labels.rank }}"
          runbook: docs/runbook.md#lockstepstraggler
      # A clean run has a suspicious step now and then, so this rule and the next two wait for three.
      # Steps that the guard has diagnosed or skipped are left to the rules below.
      - alert: LockstepSuspiciousSteps
        expr: |
          sum by (namespace, job) (increase(lockstep_suspicious_steps_total{job=~"lockstep.*"}[30m])) >= 3
            unless sum by (namespace, job) (increase(lockstep_diagnoses_total{job=~"lockstep.*"}[30m])) > 0
            unless sum by (namespace, job) (increase(lockstep_steps_skipped_total{job=~"lockstep.*", reason="spike"}[30m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.job }} has spikes in its loss or gradient norm, which the guard only watches"
          runbook: docs/runbook.md#lockstepsuspicioussteps
      # The guard cannot compute an external run's step again, so it skips a spike with no diagnosis.
      - alert: LockstepSkippedSpikes
        expr: |
          sum by (namespace, job) (increase(lockstep_steps_skipped_total{job=~"lockstep.*", reason="spike"}[30m])) >= 3
            unless on (namespace, job) last_over_time(lockstep_checkpoint_step{job=~"lockstep.*"}[30m])
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.job }} has spikes in its loss or gradient norm, which the guard skips"
          runbook: docs/runbook.md#lockstepskippedspikes
      - alert: LockstepBadData
        expr: |
          sum by (namespace, job) (increase(lockstep_diagnoses_total{job=~"lockstep.*", diagnosis="data"}[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.job }} has batches of bad data"
          runbook: docs/runbook.md#lockstepbaddata
      - alert: LockstepGlitch
        expr: |
          sum by (namespace, job) (increase(lockstep_diagnoses_total{job=~"lockstep.*", diagnosis="glitch"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.job }} had a rank compute a wrong result once, which the guard corrected"
          runbook: docs/runbook.md#lockstepglitch
      - alert: LockstepFaultyDevice
        expr: |
          sum by (namespace, job) (increase(lockstep_diagnoses_total{job=~"lockstep.*", diagnosis="faulty_device"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.job }} has fenced a worker whose device computes wrong results"
          runbook: docs/runbook.md#lockstepfaultydevice
      # The guard rolls back only for this diagnosis, and an operator's own rollback needs no alert.
      - alert: LockstepDamagedWeights
        expr: |
          sum by (namespace, job) (increase(lockstep_diagnoses_total{job=~"lockstep.*", diagnosis="weights"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.job }} had its weights damaged by an update"
          runbook: docs/runbook.md#lockstepdamagedweights
      # A paused run raises no other alert, so this one reads its own state to last as long as the pause.
      - alert: LockstepUndecided
        expr: |
          max by (namespace, job) (last_over_time(lockstep_state{job=~"lockstep.*", state="paused"}[15m])) == 1
            and on (namespace, job) (
              increase(lockstep_diagnoses_total{job=~"lockstep.*", diagnosis="undecided"}[15m]) > 0
              or last_over_time(ALERTS{job=~"lockstep.*", alertname="LockstepUndecided"}[15m])
            )
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.job }} has paused itself, because the guard cannot tell which rank is wrong"
          runbook: docs/runbook.md#lockstepundecided
      # Masked tokens have zero gradients too, hence the high share and the long wait. All of fp16 spans
      # 40 bits, so more headroom than that means another precision.
      - alert: LockstepGradientUnderflow
        expr: |
          lockstep_gradient_underflow_ratio{job=~"lockstep.*"} > 0.5
            and on (namespace, job) lockstep_overflow_headroom_bits{job=~"lockstep.*"} >= 8 <= 40
            and on (namespace, job) changes(lockstep_applied_timestamp_seconds{job=~"lockstep.*"}[5m]) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.job }} may be losing fp16 gradients to underflow, and has room for a larger loss scale"
          runbook: docs/runbook.md#lockstepgradientunderflow
