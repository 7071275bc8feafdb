{{/* How many workers there are, and what each pod asks for. */}}

{{/* The GPUs or MIG slices that workers.resources names: {"name": ..., "count": ...}, or {}. */}}
{{- define "lockstep.namedGpus" -}}
{{- $resources := .Values.workers.resources | default dict }}
{{- $found := dict }}
{{- range $name, $count := merge dict ($resources.limits | default dict) ($resources.requests | default dict) }}
{{- if and (regexMatch "^nvidia\\.com/(gpu|gpu\\.shared|mig-.+)$" $name) (gt (int $count) 0) }}
{{- $found = dict "name" $name "count" (int $count) }}
{{- end }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{- define "lockstep.perPod" -}}
{{- $gpus := include "lockstep.namedGpus" . | fromJson }}
{{- $perPod := .Values.workers.perPod | default $gpus.count | default 1 | int }}
{{- if and $gpus (ne $perPod (int $gpus.count)) }}
{{- fail (printf "workers.perPod is %d, but workers.resources asks for %d of %s. Each worker has one, so make them equal." $perPod (int $gpus.count) $gpus.name) }}
{{- end }}
{{- if and (gt $perPod 1) (contains "/mig-" ($gpus.name | default "")) }}
{{- fail (printf "workers.resources asks for %d of %s, but the workers of one pod may all see the same MIG slice. Ask for 1." $perPod $gpus.name) }}
{{- end }}
{{- $perPod }}
{{- end }}

{{- define "lockstep.ranks" -}}
{{- if include "lockstep.isExternal" . }}
{{- int .Values.job.workers }}
{{- else }}
{{- $parallel := .Values.job.parallel | default dict }}
{{- mul ($parallel.tensor | default 1) ($parallel.pipeline | default 1) ($parallel.data | default 1) }}
{{- end }}
{{- end }}

{{/*
workers.resources, with what it leaves out. A GPU worker's 16Gi hold its share of a checkpoint of 7
billion parameters on 8 ranks. A resource with only a limit gets that as its request.
*/}}
{{- define "lockstep.workerResources" -}}
{{- $perPod := include "lockstep.perPod" . | int }}
{{- $resources := merge (deepCopy (.Values.workers.resources | default dict)) (dict "requests" dict "limits" dict) }}
{{- $defaults := dict "cpu" (toString $perPod) "memory" (printf "%dMi" (mul 512 $perPod)) }}
{{- if .Values.workers.gpu }}
{{- $defaults = dict "cpu" (mul 2 $perPod | toString) "memory" (printf "%dGi" (mul 16 $perPod)) }}
{{- end }}
{{- range $name, $amount := $defaults }}
{{- if not (or (hasKey $resources.requests $name) (hasKey $resources.limits $name)) }}
{{- $_ := set $resources.requests $name $amount }}
{{- end }}
{{- end }}
{{- /* Kubernetes wants a limit for every GPU that is requested. */}}
{{- $gpus := include "lockstep.namedGpus" . | fromJson }}
{{- if or $gpus .Values.workers.gpu }}
{{- $_ := set $resources.limits ($gpus.name | default "nvidia.com/gpu") $perPod }}
{{- end }}
{{- toJson $resources }}
{{- end }}

{{/* What `lockstep check` holds the job against. The chart knows nothing of the user's own pods. */}}
{{- define "lockstep.roomEnv" -}}
{{- if not (include "lockstep.isExternal" .) }}
{{- $resources := include "lockstep.workerResources" . | fromJson -}}
- {name: LOCKSTEP_HOST_WORKERS, value: {{ include "lockstep.perPod" . | quote }}}
{{- range $name, $size := dict "LIMIT" $resources.limits.memory "REQUEST" $resources.requests.memory }}
{{- $text := kindIs "string" $size | ternary $size (int64 $size) | toString }}
{{- if regexMatch "^([1-9][0-9.]*[kKMGT]i?|[0-9]{7,})$" $text }}
- {name: LOCKSTEP_MEMORY_{{ $name }}, value: {{ quote $text }}}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
