# The defaults train the demo's small GPT on the demo's text, on two GPUs.

# The job file (docs/job-file.md). The number of workers follows from `parallel`. Put your own model
# and data under /shared, or on one of the `volumes`. Helm merges your keys into these.
job:
  model: {from: /opt/lockstep/example/model}
  data: {train: /opt/lockstep/example/opticks.txt, sequence_length: 64}
  batch: {global: 16}
  steps: 20000
  device: cuda
  precision: fp16
  parallel: {tensor: 1, data: 2}
  checkpoint: {dir: /shared/checkpoints}

coordinator:
  image: lockstep-coordinator:latest
  ports: {grpc: 7070, metrics: 7071, health: 7072}
  # How long the coordinator stays after the run's end, so that Prometheus and late workers learn the outcome.
  linger: 2m
  # How many pods may fail before the Job fails. Evictions do not count.
  backoffLimit: 50
  extraArgs: []
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

workers:
  image: lockstep-worker:latest
  gpu: true # One nvidia.com/gpu each.
  standbys: 0
  shmSize: 1Gi
  healthPort: 7073
  backoffLimit: 20 # For each worker.
  nccl: {NCCL_DEBUG: WARN} # NCCL's environment variables.
  env: []
  resources:
    requests: {cpu: "2", memory: 4Gi}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}

# Each process stays this long after SIGTERM, for a checkpoint. It is the job's faults.grace_period,
# and pods get five seconds more.
gracePeriodSeconds: 25

# Both volumes outlive the release, so that installing it again resumes the run.
storage:
  # /record, for the coordinator alone. A block device, never NFS.
  record: {size: 5Gi, storageClassName: "", existingClaim: ""}
  # /shared, for every pod. ReadWriteMany.
  shared: {size: 100Gi, storageClassName: "", existingClaim: ""}

# More environment variables for every pod, such as the credentials for checkpoints on S3.
env: []

# More volumes for every pod, such as one with your data.
volumes: []
volumeMounts: []

imagePullPolicy: IfNotPresent
imagePullSecrets: []

security:
  # Mutual TLS, and a token each for workers and operators.
  enabled: true
  # Your own Secret, with the keys that docs/security.md lists. Otherwise the chart makes one.
  existingSecret: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers. By default any pod may read the metrics, and only workers reach the rest.
  metricsFrom: [{namespaceSelector: {}}]
  operatorsFrom: []

monitoring:
  # The PodMonitor and the PrometheusRule need the Prometheus Operator, which selects them by `labels`.
  podMonitor: false
  prometheusRule: false
  labels: {}
  # A ConfigMap that the sidecar of Grafana's chart loads.
  dashboard: false

# A pod that mounts both volumes. docs/kubernetes.md says how to start it without an upgrade.
toolbox: false
