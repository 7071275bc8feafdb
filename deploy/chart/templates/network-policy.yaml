{{- if .Values.networkPolicy.enabled }}
{{- $own := include "lockstep.labels" . | fromYaml }}
{{- $workers := dict "matchLabels" (merge (dict "app.kubernetes.io/component" "worker") $own) }}
{{- $coordinator := dict "matchLabels" (merge (dict "app.kubernetes.io/component" "coordinator") $own) }}
{{- $fromWorkers := list (dict "podSelector" $workers) }}
{{- $fromRanks := $fromWorkers }}
{{- if include "lockstep.isExternal" . }}
{{- $clients := dict "matchLabels" (include "lockstep.clientLabel" . | fromYaml) }}
{{- $fromRanks = prepend (.Values.networkPolicy.clientsFrom | default list) (dict "podSelector" $clients) }}
{{- end -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "lockstep.name" . }}-coordinator
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  podSelector: {{ toJson $coordinator }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ .Values.coordinator.ports.grpc }}}]
      {{- /* A worker on the host's network has its node's address, which no pod selector matches. */}}
      {{- if not .Values.workers.hostNetwork }}
      from: {{ concat $fromRanks .Values.networkPolicy.operatorsFrom | toJson }}
      {{- end }}
    {{- with .Values.networkPolicy.metricsFrom }}
    - from: {{ toJson . }}
      ports: [{port: {{ $.Values.coordinator.ports.metrics }}}]
    {{- end }}
{{- if not (include "lockstep.isExternal" .) }}
---
# Tensors travel unencrypted, on any port, so only the run's own workers may reach a worker.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "lockstep.name" . }}-workers
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  podSelector: {{ toJson $workers }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson $fromWorkers }}
{{- end }}
{{- end }}
