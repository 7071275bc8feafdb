{{/*
Names and labels.

`helm upgrade --reuse-values` gives the chart an earlier release's values.yaml. So every template
has a default of its own for each value that is newer than the first release.
*/}}

{{- define "lockstep.name" -}}
{{- if gt (len .Release.Name) 36 }}{{ fail "the release's name has more than 36 characters, and its pods' names would not fit. Shorten it." }}{{ end -}}
{{ .Release.Name }}
{{- end }}

{{- define "lockstep.labels" -}}
app.kubernetes.io/name: lockstep
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/*
What selects one kind of pod. Takes the root and the component. The last label is one that the first
release's pods lack, so that new workers never meet its coordinator during an upgrade.
*/}}
{{- define "lockstep.selector" -}}
{{ include "lockstep.labels" (index . 0) }}
app.kubernetes.io/component: {{ index . 1 }}
lockstep/supervised: "true"
{{- end }}

{{/* The `job` label of the run's metrics. */}}
{{- define "lockstep.metricsJob" -}}
lockstep/{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}

{{- define "lockstep.coordinatorAccount" -}}
{{ .Values.coordinator.serviceAccountName | default (printf "%s-coordinator" (include "lockstep.name" .)) }}
{{- end }}

{{/* Takes the root, and "record" or "shared". */}}
{{- define "lockstep.claim" -}}
{{- $root := index . 0 }}{{ $role := index . 1 -}}
{{ (get $root.Values.storage $role).existingClaim | default (printf "%s-%s" (include "lockstep.name" $root) $role) }}
{{- end }}

{{/* Is empty if there is no shared volume. */}}
{{- define "lockstep.hasShared" -}}
{{ if and (dig "enabled" true .Values.storage.shared) (not (include "lockstep.isExternal" .)) }}true{{ end }}
{{- end }}

{{/* The job file. */}}
{{- define "lockstep.job" -}}
{{ include (include "lockstep.isExternal" . | empty | ternary "lockstep.nativeJob" "lockstep.externalJob") . }}
{{- end }}

{{- define "lockstep.nativeJob" -}}
{{- $job := deepCopy .Values.job }}
{{- /* This default is not in values.yaml, where an external run could not tell it from the user's. */}}
{{- $_ := set $job "steps" ($job.steps | default 20000) }}
{{- if $job.epochs }}{{ $_ := unset $job "steps" }}{{ end }}
{{- if $job.workers }}
{{- fail "job.workers applies only with job.workload: external. Set that, or set job.parallel instead." }}
{{- end }}
{{- if .Values.networkPolicy.clientsFrom }}
{{- fail "networkPolicy.clientsFrom applies only with job.workload: external. Set that, or leave it out." }}
{{- end }}
{{- if hasKey ($job.faults | default dict) "grace_period" }}
{{- fail "job.faults.grace_period must agree with the pods' own. Set gracePeriodSeconds instead." }}
{{- end }}
{{- if and (not .Values.workers.gpu) (eq ($job.device | default "auto") "cuda") }}
{{- fail "job.device is cuda, but workers.gpu is false. Use values-cpu.yaml, or set both." }}
{{- end }}
{{- $mounted := include "lockstep.hasShared" . }}
{{- range .Values.volumeMounts }}{{ if hasPrefix "/shared" .mountPath }}{{ $mounted = true }}{{ end }}{{ end }}
{{- if and (not $mounted) (regexMatch "^/shared(/|$)" $job.checkpoint.dir) }}
{{- fail "job.checkpoint.dir is under /shared, but storage.shared.enabled is false. Give it an s3:// address." }}
{{- end }}
{{- $_ := merge $job (dict "faults" (dict "grace_period" (printf "%ds" (int .Values.gracePeriodSeconds)))) }}
{{- toPrettyJson $job }}
{{- end }}
