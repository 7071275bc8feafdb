{{- if and .Values.security.enabled (not .Values.security.existingSecret) }}
{{- $name := include "lockstep.secret" . -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
data:
  {{- with lookup "v1" "Secret" .Release.Namespace $name }}
  {{- /* An upgrade keeps them, since the pods that are draining still use them. */}}
  {{- toYaml .data | nindent 2 }}
  {{- else }}
  {{- $service := printf "lockstep-%s" (include "lockstep.name" .) }}
  {{- $qualified := printf "%s.%s" $service .Release.Namespace }}
  {{- $hosts := list $service $qualified (printf "%s.svc" $qualified) "localhost" }}
  {{- $ca := genCA (printf "%s-ca" $service) 3650 }}
  {{- $server := genSignedCert $service (list "127.0.0.1") $hosts 3650 $ca }}
  {{- $client := genSignedCert "client" nil nil 3650 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  server.crt: {{ b64enc $server.Cert }}
  server.key: {{ b64enc $server.Key }}
  client.crt: {{ b64enc $client.Cert }}
  client.key: {{ b64enc $client.Key }}
  worker-token: {{ randAlphaNum 48 | b64enc | quote }}
  operator-token: {{ randAlphaNum 48 | b64enc | quote }}
  {{- end }}
{{- end }}
