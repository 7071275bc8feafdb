{{- $name := include "lockstep.name" . -}}
# The steward reads this through the API, so a change here restarts no pod.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-job
  labels: {{- include "lockstep.labels" . | nindent 4 }}
data:
  job.json: |
    {{- include "lockstep.job" . | nindent 4 }}
  ranks: {{ include "lockstep.ranks" . | quote }}
  standbys: {{ int .Values.workers.standbys | quote }}
  perPod: {{ include "lockstep.perPod" . | quote }}
  {{- if include "lockstep.isExternal" . }}
  workload: external
  {{- end }}
  revision: {{ quote .Release.Revision }}
---
# The steward writes the run's state and outcome here.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-status
  labels: {{- include "lockstep.labels" . | nindent 4 }}
{{- if not .Values.coordinator.serviceAccountName }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "lockstep.coordinatorAccount" . }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-steward
  labels: {{- include "lockstep.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-job], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-status], verbs: [get, patch]}
  {{- if not (include "lockstep.isExternal" .) }}
  - {apiGroups: [apps], resources: [deployments/scale], resourceNames: [{{ $name }}-workers], verbs: [get, patch]}
  {{- end }}
  {{- if include "lockstep.ownsSecret" . }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-credentials], verbs: [get, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-steward
  labels: {{- include "lockstep.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-steward}
subjects:
  # With no namespace, it is the account beside this binding, wherever that is applied.
  - kind: ServiceAccount
    name: {{ include "lockstep.coordinatorAccount" . | quote }}
