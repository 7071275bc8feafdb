{{/*
A release with `job.workload: external` is a coordinator alone. The ranks are the user's own pods.
See docs/kubernetes-pytorch.md.
*/}}

{{/* Is empty unless the release is such a one. */}}
{{- define "lockstep.isExternal" -}}
{{ if eq (toString .Values.job.workload) "external" }}true{{ end }}
{{- end }}

{{/* The label with which the NetworkPolicy lets a pod of the user's in. */}}
{{- define "lockstep.clientLabel" -}}
lockstep/client-of: {{ .Release.Name | quote }}
{{- end }}

{{/*
What values.yaml has for a run with workers. Helm merges it with the user's values, and a template
cannot read that file, so only a value that differs from this copy is known to be the user's.
*/}}
{{- define "lockstep.nativeDefaults" -}}
job:
  model: {from: /opt/lockstep/example/model}
  data: {train: /opt/lockstep/example/opticks.txt, sequence_length: 64}
  batch: {global: 16}
  device: cuda
  parallel: {tensor: 1, data: 2}
  checkpoint: {dir: /shared/checkpoints}
coordinator: {linger: 2m, backoffLimit: 50}
workers:
  gpu: true
  standbys: 0
  resources: {}
  shmSize: ""
  healthPort: 7073
  backoffLimit: 20
  nccl: {NCCL_DEBUG: WARN}
  env: []
  nodeSelector: {}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  affinity: {}
  topologySpreadConstraints: []
  podLabels: {}
  podAnnotations: {}
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""
  serviceAccountName: ""
  hostNetwork: false
  securityContext: {}
  extraArgs: []
gracePeriodSeconds: 300
storage:
  shared: {size: 100Gi, storageClassName: "", existingClaim: ""}
{{- end }}

{{/* Names each value that differs from its default, on a line. Takes a prefix, values and defaults. */}}
{{- define "lockstep.changedValues" -}}
{{- $prefix := index . 0 }}{{ $defaults := index . 2 }}
{{- range $key, $value := index . 1 }}
{{- if kindIs "map" $value }}
{{- include "lockstep.changedValues" (list (printf "%s%s." $prefix $key) $value (get $defaults $key | default dict)) }}
{{- else if and (not (kindIs "invalid" $value)) (ne (toJson $value) (toJson (index $defaults $key))) }}
{{- printf "%s%s\n" $prefix $key }}
{{- end }}
{{- end }}
{{- end }}

{{/* Fails with the names of all values that only a run with workers has a use for. */}}
{{- define "lockstep.refuseNativeValues" -}}
{{- $given := .Values.job }}
{{- $job := omit $given "workload" "workers" "precision" "steps" "loss_scale" }}
{{- $_ := set $job "optimizer" (omit ($given.optimizer | default dict) "clip_norm") }}
{{- $_ := set $job "guard" (omit ($given.guard | default dict) "action" "window" "sigma" "patience") }}
{{- $_ := set $job "faults" (omit ($given.faults | default dict) "heartbeat_timeout" "step_timeout" "coordinator_outage") }}
{{- /* The default image's tag is that of the chart which the release was installed with. */}}
{{- $workers := .Values.workers }}
{{- if hasPrefix "lockstep-worker:" ($workers.image | default "") }}{{ $workers = omit $workers "image" }}{{ end }}
{{- $unused := dict "job" $job "workers" $workers "gracePeriodSeconds" .Values.gracePeriodSeconds }}
{{- $_ := set $unused "coordinator" (pick .Values.coordinator "linger" "backoffLimit") }}
{{- $_ := set $unused "storage" (dict "shared" (omit .Values.storage.shared "enabled")) }}
{{- with include "lockstep.changedValues" (list "" $unused (include "lockstep.nativeDefaults" . | fromYaml)) }}
{{- fail (printf "job.workload is external, so your own pods train and keep their checkpoints, and these values cannot apply: %s. Leave them out." (trim . | replace "\n" ", ")) }}
{{- end }}
{{- if eq (toString ($given.loss_scale | default dict).on_overflow) "retry" }}
{{- fail "job.loss_scale.on_overflow is retry, but job.workload is external, and the coordinator cannot make your program repeat a step. Leave it out." }}
{{- end }}
{{- end }}

{{/* The job file, without the demo's keys. */}}
{{- define "lockstep.externalJob" -}}
{{- if not .Values.job.workers }}
{{- fail "job.workload is external, but job.workers is not set. Set it to your program's number of ranks." }}
{{- end }}
{{- include "lockstep.refuseNativeValues" . }}
{{- $job := dict }}
{{- range $key, $value := pick .Values.job "workload" "workers" "precision" "steps" "loss_scale" "optimizer" "guard" "faults" }}
{{- if $value }}{{ $_ := set $job $key $value }}{{ end }}
{{- end }}
{{- toPrettyJson $job }}
{{- end }}

{{/* What a pod of the user's needs, as a part of its template. It is what a worker's pod gets. */}}
{{- define "lockstep.clientPod" -}}
metadata:
  labels:
    {{ include "lockstep.clientLabel" . }}
spec:
  containers:
    - env:
        {{- include "lockstep.clientEnv" (list . (printf "lockstep-%s" .Release.Name) "worker-token") | nindent 8 }}
      {{- if .Values.security.enabled }}
      volumeMounts:
        {{- include "lockstep.credentialMounts" . | trim | nindent 8 }}
  volumes:
    {{- include "lockstep.credentialVolumes" (list . "worker") | trim | nindent 4 }}
      {{- end }}
{{- end }}
