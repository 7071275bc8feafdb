# For each command: the arguments that it requires, its flags, each with a sample value if it takes
# one, and the variables of the environment that stand in for a flag.
lockstep train:
  required: [job.yaml, --run-dir=run]
  flags: [--run-dir=run, --set=steps=1, --standbys=1, --adopt-checkpoint,
          "--metrics-listen=127.0.0.1:0", --insecure]
lockstep history:
  required: [run]
  flags: [--json, --events, --plot=plot.svg]
lockstep export:
  required: [run, out]
  flags: [--dtype=bf16, --file-size=1GB, --force]
lockstep prepare:
  required: [a.txt, b.txt, --model=model, --out=tokens]
  flags: [--model=model, --out=tokens, --force]
lockstep eval:
  required: [job.yaml]
  flags: [--run-dir=run, --set=steps=1, --json]
lockstep plan:
  required: [job.yaml]
  flags: [--set=steps=1, --devices=2, --memory=80GB, --json]
lockstep status:
  flags:
    - &client [--tls-ca=ca.crt, --tls-cert=client.crt, --tls-key=client.key, --token-file=token,
               "--coordinator=127.0.0.1:0"]
    - &operator [--json, --run-dir=run]
    - --watch
  variables: &operator_variables
    <<: &client_variables
      LOCKSTEP_COORDINATOR: --coordinator
      LOCKSTEP_TLS_CA: --tls-ca
      LOCKSTEP_TLS_CERT: --tls-cert
      LOCKSTEP_TLS_KEY: --tls-key
      LOCKSTEP_TOKEN_FILE: --token-file
    LOCKSTEP_RUN_DIR: --run-dir
lockstep explain:
  required: ["1"]
  flags: [*client, *operator]
  variables: *operator_variables
lockstep pause: &control
  flags: [*client, *operator, --wait=1m]
  variables: *operator_variables
lockstep resume: *control
lockstep checkpoint: *control
lockstep stop: *control
lockstep doctor:
  flags: [*client, *operator, --gpu, --checkpoint-dir=checkpoints]
  variables:
    <<: *operator_variables
    LOCKSTEP_CHECKPOINT_DIR: --checkpoint-dir
lockstep-coordinator:
  required: [--job=job.yaml, --run-dir=run]
  flags: [--job=job.yaml, --run-dir=run, "--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0",
          --set=steps=1, --adopt-checkpoint, --new-workers, --same-job, --evaluate, --linger=1m,
          --lock-timeout=1m, "--health-listen=127.0.0.1:0", --tls-cert=server.crt,
          --tls-key=server.key, --tls-ca=ca.crt, --worker-token-file=token,
          --operator-token-file=token, --insecure]
lockstep-worker:
  required: [--connect-timeout=200ms] # Not required, but without it a lone worker waits ten minutes.
  flags: [*client, --address=127.0.0.1, --connect-timeout=1m, --quiet, --probe,
          "--health-listen=127.0.0.1:0"]
  variables: *client_variables
