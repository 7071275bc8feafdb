{{- define "lockstep.name" -}}
{{- if gt (len .Release.Name) 36 }}{{ fail "the release's name has more than 36 characters, and its pods' names would not fit. Shorten it." }}{{ end -}}
{{ .Release.Name }}
{{- end }}

{{- define "lockstep.labels" -}}
app.kubernetes.io/name: lockstep
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The `job` label of the run's metrics. */}}
{{- define "lockstep.metricsJob" -}}
lockstep/{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}

{{- define "lockstep.secret" -}}
{{ .Values.security.existingSecret | default (printf "%s-credentials" (include "lockstep.name" .)) }}
{{- end }}

{{- define "lockstep.workers" -}}
{{- $parallel := .Values.job.parallel | default dict -}}
{{ mul ($parallel.tensor | default 1) ($parallel.pipeline | default 1) ($parallel.data | default 1) | add .Values.workers.standbys }}
{{- end }}

{{/* How many workers may be lost for good: the standbys, and those that the run can shrink by. */}}
{{- define "lockstep.spareWorkers" -}}
{{- $parallel := .Values.job.parallel | default dict -}}
{{- $data := $parallel.data | default 1 -}}
{{- $replicas := sub $data ($parallel.min_data | default $data) | max 0 -}}
{{ mul ($parallel.tensor | default 1) ($parallel.pipeline | default 1) $replicas | add .Values.workers.standbys }}
{{- end }}

{{/* A restart cannot cure exit 2 (bad job) or 3 (diverged). Evictions do not count as failures. */}}
{{- define "lockstep.failurePolicy" -}}
podReplacementPolicy: Failed
podFailurePolicy:
  rules:
    - action: FailJob
      onExitCodes: {operator: In, values: [2, 3]}
    - action: Ignore
      onPodConditions: [{type: DisruptionTarget, status: "True"}]
{{- end }}

{{/* Takes the root and the role's values. */}}
{{- define "lockstep.pod" -}}
{{- $root := index . 0 }}{{ $role := index . 1 -}}
restartPolicy: Never
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add $root.Values.gracePeriodSeconds 5 }}
imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
nodeSelector: {{ toJson $role.nodeSelector }}
tolerations: {{ toJson $role.tolerations }}
affinity: {{ toJson $role.affinity }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes the root, the role's values and its health port. */}}
{{- define "lockstep.container" -}}
{{- $root := index . 0 }}{{ $role := index . 1 }}{{ $health := index . 2 -}}
image: {{ $role.image | quote }}
imagePullPolicy: {{ $root.Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
startupProbe: {grpc: {port: {{ $health }}}, periodSeconds: 2, failureThreshold: 60}
livenessProbe: {grpc: {port: {{ $health }}}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 3}
{{- end }}

{{/* Takes the root, and the Secret's keys that the pod may see. */}}
{{- define "lockstep.volumes" -}}
{{- $root := index . 0 -}}
- name: shared
  persistentVolumeClaim:
    claimName: {{ $root.Values.storage.shared.existingClaim | default (printf "%s-shared" (include "lockstep.name" $root)) | quote }}
- {name: tmp, emptyDir: {}}
{{- if $root.Values.security.enabled }}
- name: credentials
  secret:
    secretName: {{ include "lockstep.secret" $root | quote }}
    defaultMode: 0440
    items:
      {{- range index . 1 }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
{{- end }}
{{- range $root.Values.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "lockstep.mounts" -}}
- {name: shared, mountPath: /shared}
- {name: tmp, mountPath: /tmp}
{{- if .Values.security.enabled }}
- {name: credentials, mountPath: /credentials, readOnly: true}
{{- end }}
{{- range .Values.volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/*
What lets `lockstep` and the worker reach the coordinator with no flags. Takes the root, the
coordinator's host and the token's key.
*/}}
{{- define "lockstep.clientEnv" -}}
{{- $root := index . 0 -}}
- {name: LOCKSTEP_COORDINATOR, value: "{{ index . 1 }}:{{ $root.Values.coordinator.ports.grpc }}"}
- {name: LOCKSTEP_CHECKPOINT_DIR, value: {{ $root.Values.job.checkpoint.dir | replace "$" "$$" | quote }}}
{{- if $root.Values.security.enabled }}
- {name: LOCKSTEP_TLS_CA, value: /credentials/ca.crt}
- {name: LOCKSTEP_TLS_CERT, value: /credentials/client.crt}
- {name: LOCKSTEP_TLS_KEY, value: /credentials/client.key}
- {name: LOCKSTEP_TOKEN_FILE, value: /credentials/{{ index . 2 }}}
{{- end }}
{{- range $root.Values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}
