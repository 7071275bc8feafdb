{{- if .Values.toolbox }}
{{- $name := include "lockstep.name" . -}}
# Somewhere to run `lockstep` once there is no coordinator.
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-toolbox
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  {{- include "lockstep.pod" (list . .Values.coordinator) | nindent 2 }}
  containers:
    - name: toolbox
      image: {{ .Values.coordinator.image | quote }}
      command: [sleep, 1d]
      env:
        - {name: LOCKSTEP_RUN_DIR, value: /record/run}
        {{- range .Values.env }}
        - {{ toJson . }}
        {{- end }}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: record, mountPath: /record}
        - {name: shared, mountPath: /shared}
        {{- range .Values.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    {{- range .Values.volumes }}
    - {{ toJson . }}
    {{- end }}
    {{- range list "record" "shared" }}
    - name: {{ . }}
      persistentVolumeClaim:
        claimName: {{ (get $.Values.storage .).existingClaim | default (printf "%s-%s" $name .) | quote }}
    {{- end }}
{{- end }}
