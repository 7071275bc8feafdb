apiVersion: v2
name: lockstep
description: One mixed-precision training run, with a coordinator and its workers
version: 0.1.0
appVersion: latest
# For a Job's successPolicy and podFailurePolicy.
kubeVersion: ">=1.31.0-0"
