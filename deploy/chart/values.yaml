# The defaults train the demo's small GPT on the demo's text, on two GPUs.

# The job file (docs/job-file.md). The number of workers follows from `parallel`. Put your own model
# and data under /shared, or on one of the `volumes`. Helm merges your keys into these.
#
# With `workload: external` and `workers: N`, the release is a coordinator alone, for N ranks of your
# own PyTorch program. docs/kubernetes-pytorch.md lists the values that apply then.
job:
  model: {from: /opt/lockstep/example/model}
  data: {train: /opt/lockstep/example/opticks.txt, sequence_length: 64}
  batch: {global: 16}
  # steps: 20000 is the default, unless the job has `epochs` or is external.
  device: cuda
  precision: fp16
  parallel: {tensor: 1, data: 2}
  checkpoint: {dir: /shared/checkpoints}

coordinator:
  image: lockstep-coordinator:0.2.0
  ports: {grpc: 7070, metrics: 7071, health: 7072}
  # How long the coordinator serves after the run's end, so that Prometheus learns the outcome.
  linger: 2m
  # How often the coordinator is restarted with no new step, before the run has failed. A wait for
  # workers that outlasts faults.step_timeout counts once. Evictions do not count.
  backoffLimit: 50
  resources:
    requests: {cpu: 500m, memory: 512Mi}

  # These go to the pod as they are.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  podLabels: {}
  podAnnotations: {}
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""
  serviceAccountName: "" # The chart binds the steward's Role to it. By default it makes one.
  hostNetwork: false
  # Keys of a pod's or a container's, over defaults that run as user 10001. "" removes one.
  securityContext: {}
  extraArgs: [] # For lockstep-coordinator.

workers:
  image: lockstep-worker:0.2.0
  gpu: true # One for each worker.
  # Workers in a pod. NVLink works only within a pod, so give it the node's number of GPUs. By
  # default it is the number of GPUs in `resources`, or else 1.
  perPod: null
  # Spare workers. The number of pods is rounded up, which may give more.
  standbys: 0
  # Of a pod, with any kind of resource, such as MIG or RDMA. What you leave out is, for each worker,
  # one nvidia.com/gpu and a request of 2 cores and 16Gi, or without GPUs of 1 core and 512Mi.
  resources: {}
  shmSize: "" # Of a pod. By default 1Gi for each worker.
  healthPort: 7073
  # How often one worker is restarted in its pod, since it last ran for an hour. After that the
  # container exits, and Kubernetes restarts it.
  backoffLimit: 20
  nccl: {NCCL_DEBUG: WARN} # NCCL's environment variables.
  env: []

  # These go to the pods as they are.
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  topologySpreadConstraints: []
  podLabels: {}
  podAnnotations: {}
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""
  serviceAccountName: ""
  hostNetwork: false
  securityContext: {} # As the coordinator's. Give both the same user.
  extraArgs: [] # For each lockstep-worker.

# A process stays at most this long after SIGTERM, for a checkpoint. It is the job's
# faults.grace_period, and pods get five seconds more. 7 billion parameters make 84 GB.
gracePeriodSeconds: 300

# How long a pod stays on a node that Kubernetes has marked unreachable, before it is replaced.
nodeLossSeconds: 30

# Before an upgrade changes anything, a pod beside the coordinator checks the new job and image.
upgradeCheck: true

# Both volumes outlive the release, so that installing it again resumes the run.
storage:
  # /record, for the coordinator alone. A block device, never NFS.
  record: {size: 5Gi, storageClassName: "", existingClaim: ""}
  # /shared, for every pod. ReadWriteMany. A run with its checkpoints on S3 can do without.
  shared: {enabled: true, size: 100Gi, storageClassName: "", existingClaim: ""}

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
  # Secrets with tls.crt, tls.key and ca.crt, as cert-manager makes them. Give both or neither.
  serverSecret: ""
  clientSecret: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers. By default any pod may read the metrics, and only workers reach the rest.
  metricsFrom: [{namespaceSelector: {}}]
  operatorsFrom: []
  # An external run's ranks, beyond the pods of this namespace with the label lockstep/client-of: RELEASE.
  clientsFrom: []

monitoring:
  # The PodMonitor and the PrometheusRule need the Prometheus Operator, which selects them by `labels`.
  podMonitor: false
  prometheusRule: false
  labels: {}
  # A ConfigMap that the sidecar of Grafana's chart loads.
  dashboard: false

# A pod that mounts both volumes. docs/runbook.md says how to start it without a release.
# In a release it is called RELEASE-toolbox, and after an upgrade RELEASE-toolbox-REVISION.
toolbox: false
