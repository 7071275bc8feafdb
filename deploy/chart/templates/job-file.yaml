{{- $job := deepCopy .Values.job }}
{{- if hasKey ($job.faults | default dict) "grace_period" }}
{{- fail "job.faults.grace_period must agree with the pods' own. Set gracePeriodSeconds instead." }}
{{- end }}
{{- if and (not .Values.workers.gpu) (eq ($job.device | default "auto") "cuda") }}
{{- fail "job.device is cuda, but workers.gpu is false. Use values-cpu.yaml, or set both." }}
{{- end }}
{{- $_ := merge $job (dict "faults" (dict "grace_period" (printf "%ds" (int .Values.gracePeriodSeconds)))) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "lockstep.name" . }}-job
  labels: {{- include "lockstep.labels" . | nindent 4 }}
data:
  job.json: |
    {{- toPrettyJson $job | nindent 4 }}
