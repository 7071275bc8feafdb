# Each case lists every alert that fires.
rule_files: [../../deploy/chart/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: A healthy fp16 run, whose scale starts too high and overflows once more, never alerts
    interval: 1m
    input_series:
      - series: lockstep_step{job="lockstep"}
        values: 0+100x200
      - series: lockstep_state{job="lockstep", state="training"}
        values: 1x200
      - series: lockstep_applied_timestamp_seconds{job="lockstep"}
        values: 0+60x200
      - series: lockstep_steps_applied_total{job="lockstep"}
        values: 0+100x200
      - series: lockstep_steps_skipped_total{job="lockstep", reason="gradient_overflow"}
        values: 0 12x40 13x160
      - series: lockstep_loss_scale{job="lockstep"}
        values: 268435456 65536x40 32768x160
      - series: lockstep_checkpoint_step{job="lockstep"}
        values: 0+100x200
      - series: lockstep_checkpoint_timestamp_seconds{job="lockstep"}
        values: 0+60x200
      - series: lockstep_recoveries_total{job="lockstep", cause="worker_lost"}
        values: 0x40 1x160
      - series: lockstep_rank_compute_seconds{job="lockstep", rank="0"}
        values: 1x200
      - series: lockstep_rank_compute_seconds{job="lockstep", rank="1"}
        values: 1.1x200
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples: []
      - expr: *firing
        eval_time: 16m
        exp_samples: []
      - expr: *firing
        eval_time: 43m
        exp_samples: []
      - expr: *firing
        eval_time: 48m
        exp_samples: []
      - expr: *firing
        eval_time: 58m
        exp_samples: []
      - expr: *firing
        eval_time: 180m
        exp_samples: []

  - name: A run that only skips
    interval: 1m
    input_series:
      - series: lockstep_step{job="lockstep"}
        values: 0+100x200
      - series: lockstep_state{job="lockstep", state="training"}
        values: 1x200
      - series: lockstep_applied_timestamp_seconds{job="lockstep"}
        values: 0+60x10 600x100
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 27m
        exp_samples:
          - {labels: '{alertname="LockstepNoAppliedStep"}', value: 1}

  - name: A paused run
    interval: 1m
    input_series:
      - series: lockstep_step{job="lockstep"}
        values: 5x200
      - series: lockstep_state{job="lockstep", state="paused"}
        values: 1x200
      - series: lockstep_applied_timestamp_seconds{job="lockstep"}
        values: 1x200
      - series: lockstep_checkpoint_step{job="lockstep"}
        values: 5x200
      - series: lockstep_checkpoint_timestamp_seconds{job="lockstep"}
        values: 1x200
    promql_expr_test:
      - expr: *firing
        eval_time: 180m
        exp_samples: []

  - name: A run that diverges, and whose coordinator then exits
    interval: 1m
    input_series:
      - series: lockstep_step{job="lockstep"}
        values: 0+100x10 stale
      - series: lockstep_state{job="lockstep", state="diverged"}
        values: 0x8 1 1 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="LockstepDiverged"}', value: 1}

  - name: A run that is done
    interval: 1m
    input_series:
      - series: lockstep_step{job="lockstep"}
        values: 0+100x10 stale
      - series: lockstep_state{job="lockstep", state="done"}
        values: 0x8 1 1 stale
      - series: lockstep_applied_timestamp_seconds{job="lockstep"}
        values: 0+60x10 stale
      - series: up{job="lockstep"}
        values: 1x10 0x100
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples: []

  - name: A coordinator that restarts, and later vanishes
    interval: 1m
    input_series:
      - series: lockstep_step{job="lockstep"}
        values: 0+100x10 stale _ 1000+100x10 stale
      - series: lockstep_state{job="lockstep", state="done"}
        values: 0x10 stale _ 0x10 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 17m
        exp_samples: []
      - expr: *firing
        eval_time: 31m
        exp_samples:
          - {labels: '{alertname="LockstepCoordinatorDown"}', value: 1}

  - name: A coordinator that never reports
    interval: 1m
    input_series:
      - {series: 'up{job="lockstep"}', values: 0x100}
    promql_expr_test:
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="LockstepCoordinatorAbsent"}', value: 1}

  - name: A coordinator that gives up on its workers every ten minutes
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 5x9 stale 5x9 stale 5x9}
      - {series: 'lockstep_applied_timestamp_seconds{job="lockstep"}', values: 1x9 stale 1x9 stale 1x9}
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="LockstepNoAppliedStep"}', value: 1}

  - name: Many drains
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x200}
      - {series: 'lockstep_generation{job="lockstep"}', values: 0+0.5x200}
      - {series: 'lockstep_recoveries_total{job="lockstep", cause="drain"}', values: 0+0.5x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: []}

  - name: A run that grows back, one replica at a time
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x200}
      - {series: 'lockstep_generation{job="lockstep"}', values: 0+0.5x200}
      - {series: 'lockstep_recoveries_total{job="lockstep", cause="resize"}', values: 0+0.5x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: []}

  - name: A run that trains without one of its workers for an hour
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x200}
      - {series: 'lockstep_applied_timestamp_seconds{job="lockstep"}', values: 0+60x200}
      - {series: 'lockstep_workers_needed{job="lockstep"}', values: 4x200}
      - {series: 'lockstep_workers_connected{job="lockstep"}', values: 4x10 3x60 4x100}
    promql_expr_test:
      - {expr: *firing, eval_time: 35m, exp_samples: []}
      - expr: *firing
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="LockstepShrunk"}', value: 1}
      - {expr: *firing, eval_time: 75m, exp_samples: []}

  - name: A run that waits for a worker has not shrunk
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x10 1000x100}
      - {series: 'lockstep_applied_timestamp_seconds{job="lockstep"}', values: 0+60x10 600x100}
      - {series: 'lockstep_workers_needed{job="lockstep"}', values: 4x200}
      - {series: 'lockstep_workers_connected{job="lockstep"}', values: 4x10 3x100}
    promql_expr_test:
      - expr: *firing
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="LockstepNoAppliedStep"}', value: 1}

  - name: Recoveries every few minutes
    interval: 1m
    input_series:
      - series: lockstep_step{job="lockstep"}
        values: 0+100x200
      - series: lockstep_recoveries_total{job="lockstep", cause="worker_lost"}
        values: 0+0.25x200
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="LockstepRestartLoop"}', value: 1}

  - name: Workers that die before any recovery
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 5x200}
      - {series: 'lockstep_generation{job="lockstep"}', values: 0+0.5x200}
      - {series: 'lockstep_recoveries_total{job="lockstep", cause="drain"}', values: 0x200}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="LockstepRestartLoop"}', value: 1}

  - name: No checkpoint
    interval: 1m
    input_series:
      - series: lockstep_step{job="lockstep"}
        values: 0+100x200
      - series: lockstep_checkpoint_step{job="lockstep"}
        values: 0x200
      - series: lockstep_checkpoint_timestamp_seconds{job="lockstep"}
        values: 0x200
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples: []
      - expr: *firing
        eval_time: 140m
        exp_samples:
          - {labels: '{alertname="LockstepStaleCheckpoint"}', value: 1}

  - name: One skip in ten
    interval: 1m
    input_series:
      - series: lockstep_step{job="lockstep"}
        values: 0+100x200
      - series: lockstep_steps_applied_total{job="lockstep"}
        values: 0+90x200
      - series: lockstep_steps_skipped_total{job="lockstep", reason="gradient_overflow"}
        values: 0+10x200
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="LockstepHighSkipRate"}', value: 1}

  - name: A scale that keeps halving
    interval: 1m
    input_series:
      - series: lockstep_step{job="lockstep"}
        values: 0+100x200
      - series: lockstep_loss_scale{job="lockstep"}
        values: 65536x10 8192 1024 256 64 16x100
    promql_expr_test:
      - expr: *firing
        eval_time: 13m
        exp_samples: []
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="LockstepCollapsingScale"}', value: 1}

  - name: A scale of 1, as in bf16
    interval: 1m
    input_series:
      - series: lockstep_step{job="lockstep"}
        values: 0+100x200
      - series: lockstep_loss_scale{job="lockstep"}
        values: 1x200
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: []

  - name: The ranks of a shrunk run are no stragglers beside those that it lacks
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x200}
      - {series: 'lockstep_state{job="lockstep", state="training"}', values: 1x200}
      - {series: 'lockstep_rank_compute_seconds{job="lockstep", rank="0"}', values: 1x10 2x100}
      - {series: 'lockstep_rank_compute_seconds{job="lockstep", rank="1"}', values: 1x10 0x100}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: []}

  - name: One slow rank of two
    interval: 1m
    input_series:
      - series: lockstep_step{job="lockstep"}
        values: 0+100x200
      - series: lockstep_state{job="lockstep", state="training"}
        values: 1x200
      - series: lockstep_rank_compute_seconds{job="lockstep", rank="0"}
        values: 1x200
      - series: lockstep_rank_compute_seconds{job="lockstep", rank="1"}
        values: 1.5x200
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="LockstepStraggler"}', value: 1}

  - name: A healthy run does not hide the lost coordinator of its namesake in another namespace
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep", namespace="red"}', values: 0+100x10 stale}
      - {series: 'lockstep_step{job="lockstep", namespace="blue"}', values: 0+100x200}
    promql_expr_test:
      - expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="LockstepCoordinatorDown", namespace="red"}', value: 1}

  - name: Clean steps are suspicious now and then, and the guard that protects skips them
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x200}
      - {series: 'lockstep_suspicious_steps_total{job="lockstep"}', values: 0x9 2x49 4x100}
      - {series: 'lockstep_diagnoses_total{job="lockstep", diagnosis="data"}', values: 0x59 2x100}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - {expr: *firing, eval_time: 70m, exp_samples: []}

  - name: A spike that the guard only watches
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x200}
      - {series: 'lockstep_suspicious_steps_total{job="lockstep"}', values: 0x9 3x100}
      - {series: 'lockstep_diagnoses_total{job="lockstep", diagnosis="data"}', values: 0x100}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="LockstepSuspiciousSteps"}', value: 1}
      - {expr: *firing, eval_time: 45m, exp_samples: []}

  - name: Twelve batches of garbage that the guard skips
    interval: 1m
    input_series:
      - {series: 'lockstep_checkpoint_step{job="lockstep"}', values: 0+100x200}
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x200}
      - {series: 'lockstep_steps_applied_total{job="lockstep"}', values: 0+100x9 988+100x100}
      - {series: 'lockstep_steps_skipped_total{job="lockstep", reason="spike"}', values: 0x9 12x100}
      - {series: 'lockstep_suspicious_steps_total{job="lockstep"}', values: 0x9 12x100}
      - {series: 'lockstep_diagnoses_total{job="lockstep", diagnosis="data"}', values: 0x9 12x100}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="LockstepBadData"}', value: 1}
      - {expr: *firing, eval_time: 45m, exp_samples: []}

  - name: A glitch, and later a faulty device
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x200}
      - {series: 'lockstep_suspicious_steps_total{job="lockstep"}', values: 0x9 1x79 2x100}
      - {series: 'lockstep_diagnoses_total{job="lockstep", diagnosis="glitch"}', values: 0x9 1x190}
      - {series: 'lockstep_diagnoses_total{job="lockstep", diagnosis="faulty_device"}', values: 0x89 1x100}
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="LockstepGlitch"}', value: 1}
      - {expr: *firing, eval_time: 80m, exp_samples: []}
      - expr: *firing
        eval_time: 91m
        exp_samples:
          - {labels: '{alertname="LockstepFaultyDevice"}', value: 1}
      - {expr: *firing, eval_time: 160m, exp_samples: []}

  - name: The guard rolls damaged weights back
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x9 700+100x100}
      - {series: 'lockstep_suspicious_steps_total{job="lockstep"}', values: 0x9 1x100}
      - {series: 'lockstep_diagnoses_total{job="lockstep", diagnosis="weights"}', values: 0x9 1x100}
      - {series: 'lockstep_rollbacks_total{job="lockstep"}', values: 0x9 1x100}
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="LockstepDamagedWeights"}', value: 1}
      - {expr: *firing, eval_time: 80m, exp_samples: []}

  - name: A run that pauses itself alerts until it resumes, through a restart, and not when an operator pauses it
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 5x59 stale _ 5x200}
      - {series: 'lockstep_diagnoses_total{job="lockstep", diagnosis="undecided"}', values: 0x9 1x49 stale _ 1x200}
      - {series: 'lockstep_state{job="lockstep", state="paused"}', values: 0x11 1x47 stale _ 1x117 0x39 1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 13m
        exp_samples: &undecided
          - {labels: '{alertname="LockstepUndecided"}', value: 1}
      - {expr: *firing, eval_time: 61m, exp_samples: *undecided}
      - {expr: *firing, eval_time: 179m, exp_samples: *undecided}
      - {expr: *firing, eval_time: 181m, exp_samples: []}
      - {expr: *firing, eval_time: 230m, exp_samples: []}

  - name: Rollbacks and second opinions are not lost processes
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x200}
      - {series: 'lockstep_generation{job="lockstep"}', values: 0+1x200}
      - {series: 'lockstep_recoveries_total{job="lockstep", cause="rollback"}', values: 0+0.5x200}
      - {series: 'lockstep_recoveries_total{job="lockstep", cause="second_opinion"}', values: 0+0.5x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: []}

  - name: Steps that a rollback has superseded need no checkpoint
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 1000+100x59 1000+100x200}
      - {series: 'lockstep_checkpoint_step{job="lockstep"}', values: 1000x260}
      - {series: 'lockstep_checkpoint_timestamp_seconds{job="lockstep"}', values: 0x260}
    promql_expr_test:
      - {expr: *firing, eval_time: 150m, exp_samples: []}
      - expr: *firing
        eval_time: 200m
        exp_samples:
          - {labels: '{alertname="LockstepStaleCheckpoint"}', value: 1}

  - name: A diverged run that a rollback revives
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x10 stale _x20 500+100x100}
      - {series: 'lockstep_state{job="lockstep", state="diverged"}', values: 0x8 1 1 stale _x20 0x100}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="LockstepDiverged"}', value: 1}
      - {expr: *firing, eval_time: 35m, exp_samples: []}

  - name: Gradients that underflow in fp16, until a larger scale leaves no headroom
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x200}
      - {series: 'lockstep_applied_timestamp_seconds{job="lockstep"}', values: 0+60x200}
      - {series: 'lockstep_gradient_underflow_ratio{job="lockstep"}', values: 0.9x200}
      - {series: 'lockstep_overflow_headroom_bits{job="lockstep"}', values: 14x89 2x100}
    promql_expr_test:
      - {expr: *firing, eval_time: 50m, exp_samples: []}
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="LockstepGradientUnderflow"}', value: 1}
      - {expr: *firing, eval_time: 95m, exp_samples: []}

  - name: Zeros in bf16, few zeros in fp16, and a run with no probe are not underflow
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x240}
      - {series: 'lockstep_applied_timestamp_seconds{job="lockstep"}', values: 0+60x240}
      - {series: 'lockstep_gradient_underflow_ratio{job="lockstep"}', values: 0.9x79 0.3x79 NaN+0x79}
      - {series: 'lockstep_overflow_headroom_bits{job="lockstep"}', values: 120x79 14x79 NaN+0x79}
    promql_expr_test:
      - {expr: *firing, eval_time: 75m, exp_samples: []}
      - {expr: *firing, eval_time: 155m, exp_samples: []}
      - {expr: *firing, eval_time: 235m, exp_samples: []}

  - name: An external run waits an hour for its ranks, trains for three in bf16, is done, and goes on
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0x59 100+100x179 18000x59 18100+100x30}
      - {series: 'lockstep_applied_timestamp_seconds{job="lockstep"}', values: 0x59 3600+60x179 14340x59 18000+60x30}
      - {series: 'lockstep_generation{job="lockstep"}', values: 0x59 1x239 2x30}
      - {series: 'lockstep_workers_needed{job="lockstep"}', values: 2x330}
      - {series: 'lockstep_workers_connected{job="lockstep"}', values: 0x59 2x179 0x59 2x30}
      - {series: 'lockstep_loss_scale{job="lockstep"}', values: 65536x59 1x270}
      - {series: 'lockstep_state{job="lockstep", state="done"}', values: 0x239 1x59 0x30}
      - {series: 'lockstep_gradient_underflow_ratio{job="lockstep"}', values: NaN+0x330}
      - {series: 'lockstep_overflow_headroom_bits{job="lockstep"}', values: NaN+0x330}
      - {series: 'lockstep_events_total{job="lockstep", kind="loss"}', values: 0x330}
    promql_expr_test:
      - {expr: *firing, eval_time: 55m, exp_samples: []}
      - {expr: *firing, eval_time: 70m, exp_samples: []}
      - {expr: *firing, eval_time: 235m, exp_samples: []}
      - {expr: *firing, eval_time: 295m, exp_samples: []}
      - {expr: *firing, eval_time: 301m, exp_samples: []}
      - {expr: *firing, eval_time: 320m, exp_samples: []}

  - name: An external run that gets one of its two ranks, and turns it away
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0x100}
      - {series: 'lockstep_applied_timestamp_seconds{job="lockstep"}', values: 0x100}
      - {series: 'lockstep_generation{job="lockstep"}', values: 0x100}
      - {series: 'lockstep_workers_needed{job="lockstep"}', values: 2x100}
      - {series: 'lockstep_workers_connected{job="lockstep"}', values: 0x29 1x9 0x60}
      - {series: 'lockstep_events_total{job="lockstep", kind="loss"}', values: 0x39 1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 35m, exp_samples: []}
      - expr: *firing
        eval_time: 55m
        exp_samples:
          - {labels: '{alertname="LockstepNoAppliedStep"}', value: 1}

  - name: An external run whose ranks hang
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x10 1000x100}
      - {series: 'lockstep_applied_timestamp_seconds{job="lockstep"}', values: 0+60x10 600x100}
      - {series: 'lockstep_generation{job="lockstep"}', values: 1x110}
      - {series: 'lockstep_workers_needed{job="lockstep"}', values: 2x110}
      - {series: 'lockstep_workers_connected{job="lockstep"}', values: 2x110}
      - {series: 'lockstep_events_total{job="lockstep", kind="loss"}', values: 0x110}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - expr: *firing
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="LockstepNoAppliedStep"}', value: 1}

  - name: A run whose own workers never come
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0x100}
      - {series: 'lockstep_checkpoint_step{job="lockstep"}', values: 0x100}
      - {series: 'lockstep_applied_timestamp_seconds{job="lockstep"}', values: 0x100}
      - {series: 'lockstep_generation{job="lockstep"}', values: 0x100}
      - {series: 'lockstep_workers_connected{job="lockstep"}', values: 0x100}
      - {series: 'lockstep_events_total{job="lockstep", kind="loss"}', values: 0x100}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="LockstepNoAppliedStep"}', value: 1}

  - name: An external run whose scale keeps halving
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0x4 100+100x100}
      - {series: 'lockstep_generation{job="lockstep"}', values: 0x4 1x100}
      - {series: 'lockstep_loss_scale{job="lockstep"}', values: 65536x10 8192 1024 256 64 16x100}
    promql_expr_test:
      - {expr: *firing, eval_time: 13m, exp_samples: []}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="LockstepCollapsingScale"}', value: 1}

  - name: An external program that often ends and starts again, and later often dies
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x200}
      - {series: 'lockstep_generation{job="lockstep"}', values: 1+0.5x200}
      - {series: 'lockstep_recoveries_total{job="lockstep", cause="resume"}', values: 0+0.5x60 30x140}
      - {series: 'lockstep_recoveries_total{job="lockstep", cause="worker_lost"}', values: 0x60 0.5+0.5x139}
    promql_expr_test:
      - {expr: *firing, eval_time: 55m, exp_samples: []}
      - expr: *firing
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="LockstepRestartLoop"}', value: 1}

  - name: Spikes that the guard skips in an external run, two at first and later five
    interval: 1m
    input_series:
      - {series: 'lockstep_step{job="lockstep"}', values: 0+100x200}
      - {series: 'lockstep_steps_applied_total{job="lockstep"}', values: 0+100x200}
      - {series: 'lockstep_steps_skipped_total{job="lockstep", reason="spike"}', values: 0x9 2x49 7x100}
      - {series: 'lockstep_suspicious_steps_total{job="lockstep"}', values: 0x9 2x49 7x100}
      - {series: 'lockstep_diagnoses_total{job="lockstep", diagnosis="data"}', values: 0x200}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="LockstepSkippedSpikes"}', value: 1}
      - {expr: *firing, eval_time: 95m, exp_samples: []}
