{{/* How certificates and tokens reach the pods. See docs/security.md. */}}

{{/* Is empty unless the steward fills a Secret of the chart's own. */}}
{{- define "lockstep.ownsSecret" -}}
{{ if and .Values.security.enabled (not .Values.security.existingSecret) }}true{{ end }}
{{- end }}

{{- define "lockstep.secret" -}}
{{ .Values.security.existingSecret | default (printf "%s-credentials" (include "lockstep.name" .)) }}
{{- end }}

{{/* Is empty unless the certificates are in Secrets with cert-manager's keys. */}}
{{- define "lockstep.hasTlsSecrets" -}}
{{- with .Values.security }}
{{- if ne (empty .serverSecret) (empty .clientSecret) }}
{{- fail "security.serverSecret and security.clientSecret go together. Give both." }}
{{- end }}
{{- if .serverSecret }}true{{ end }}
{{- end }}
{{- end }}

{{/* The folder of the certificates. The tokens are always in /credentials. */}}
{{- define "lockstep.tlsFolder" -}}
{{ include "lockstep.hasTlsSecrets" . | empty | ternary "/credentials" "/tls" }}
{{- end }}

{{/* Takes the root and the component. A worker gets neither the server's key nor the operators' token. */}}
{{- define "lockstep.credentialVolumes" -}}
{{- $root := index . 0 }}{{ $coordinator := eq (index . 1) "coordinator" }}
{{- if $root.Values.security.enabled }}
{{- $sides := $coordinator | ternary (list "client" "server") (list "client") }}
{{- $keys := $coordinator | ternary (list "worker-token" "operator-token") (list "worker-token") }}
{{- if include "lockstep.hasTlsSecrets" $root }}
- name: tls
  projected:
    defaultMode: 0444
    sources:
      {{- range $sides }}
      - secret:
          name: {{ get $root.Values.security (printf "%sSecret" .) | quote }}
          items:
            - {key: tls.crt, path: {{ . }}.crt}
            - {key: tls.key, path: {{ . }}.key}
            {{- if eq . "client" }}
            - {key: ca.crt, path: ca.crt}
            {{- end }}
      {{- end }}
{{- else }}
{{- $keys = append $keys "ca.crt" }}
{{- range $sides }}{{ $keys = concat $keys (list (printf "%s.crt" .) (printf "%s.key" .)) }}{{ end }}
{{- end }}
- name: credentials
  {{- if and $coordinator (include "lockstep.ownsSecret" $root) }}
  emptyDir: {medium: Memory}
  {{- else }}
  secret:
    secretName: {{ include "lockstep.secret" $root | quote }}
    defaultMode: 0444
    items:
      {{- range $keys }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "lockstep.credentialMounts" -}}
{{- if .Values.security.enabled }}
- {name: credentials, mountPath: /credentials}
{{- if include "lockstep.hasTlsSecrets" . }}
- {name: tls, mountPath: /tls}
{{- end }}
{{- end }}
{{- end }}

{{/*
What lets `lockstep` and the worker reach the coordinator with no flags. Takes the root, the
coordinator's host and the token's key.
*/}}
{{- define "lockstep.clientEnv" -}}
{{- $root := index . 0 }}{{ $tls := include "lockstep.tlsFolder" $root -}}
- {name: LOCKSTEP_COORDINATOR, value: "{{ index . 1 }}:{{ $root.Values.coordinator.ports.grpc }}"}
{{- if not (include "lockstep.isExternal" $root) }}
- {name: LOCKSTEP_CHECKPOINT_DIR, value: {{ $root.Values.job.checkpoint.dir | replace "$" "$$" | quote }}}
{{- end }}
{{- if $root.Values.security.enabled }}
- {name: LOCKSTEP_TLS_CA, value: {{ $tls }}/ca.crt}
- {name: LOCKSTEP_TLS_CERT, value: {{ $tls }}/client.crt}
- {name: LOCKSTEP_TLS_KEY, value: {{ $tls }}/client.key}
- {name: LOCKSTEP_TOKEN_FILE, value: /credentials/{{ index . 2 }}}
{{- end }}
{{- end }}
