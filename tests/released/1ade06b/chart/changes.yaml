# Every value of the chart, with a setting that differs from the test's starting point.
job.model.from: /data/model
job.data.train: /data/text
job.data.sequence_length: 32
job.batch.global: 32
job.steps: 5
job.seed: 5
job.device: auto
job.precision: bf16
job.gradient_dtype: model
job.loss_scale: {initial: 8}
job.optimizer: {lr: 0.5}
job.parallel.tensor: 2
job.parallel.pipeline: 2
job.parallel.data: 4
job.parallel.zero: 1
job.parallel.recompute: true
job.threads: 2
job.checkpoint.every_steps: 5
job.checkpoint.keep: 5
job.checkpoint.dir: /shared/other
job.faults: {max_restarts: 5}
job.audit: {every_steps: 5}
job.validation: {every_steps: 5}
job.inject: [{step: 5, rank: 0}]
coordinator.image: other
coordinator.ports.grpc: 8000
coordinator.ports.metrics: 8000
coordinator.ports.health: 8000
coordinator.linger: 5m
coordinator.backoffLimit: 5
coordinator.extraArgs: [--same-job]
coordinator.resources: {limits: {memory: 8Gi}}
coordinator.nodeSelector: {pool: other}
coordinator.tolerations: [{operator: Exists}]
coordinator.affinity: {nodeAffinity: {}}
workers.image: other
workers.gpu: false
workers.standbys: 1
workers.shmSize: 2Gi
workers.healthPort: 8000
workers.backoffLimit: 5
workers.nccl: {NCCL_SOCKET_IFNAME: eth1}
workers.env: [{name: A, value: b}]
workers.resources: {limits: {memory: 8Gi}}
workers.nodeSelector: {pool: other}
workers.tolerations: [{operator: Exists}]
workers.affinity: {nodeAffinity: {}}
gracePeriodSeconds: 50
storage.record.size: 1Gi
storage.record.storageClassName: other
storage.record.existingClaim: other
storage.shared.size: 1Gi
storage.shared.storageClassName: other
storage.shared.existingClaim: other
volumes: [{name: data, emptyDir: {}}]
volumeMounts: [{name: data, mountPath: /data}]
imagePullPolicy: Always
imagePullSecrets: [{name: other}]
security.enabled: false
security.existingSecret: other
networkPolicy.enabled: false
networkPolicy.metricsFrom: [{podSelector: {}}]
networkPolicy.operatorsFrom: [{podSelector: {}}]
monitoring.podMonitor: true
monitoring.prometheusRule: true
monitoring.labels: {release: other}
monitoring.dashboard: false
toolbox: true
