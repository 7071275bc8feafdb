{{- $name := include "lockstep.name" . }}
{{- $ports := .Values.coordinator.ports -}}
apiVersion: v1
kind: Service
metadata:
  name: lockstep-{{ $name }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  publishNotReadyAddresses: true
  selector:
    {{- include "lockstep.labels" . | nindent 4 }}
    app.kubernetes.io/component: coordinator
    # New workers must never meet the coordinator that an upgrade is replacing.
    lockstep/revision: {{ quote .Release.Revision }}
  ports:
    - {name: grpc, port: {{ $ports.grpc }}}
    - {name: metrics, port: {{ $ports.metrics }}}
---
# A Job cannot be changed, so each upgrade replaces it. The old pods drain, and the new ones resume.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-coordinator-{{ .Release.Revision }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  backoffLimit: {{ int .Values.coordinator.backoffLimit }}
  {{- include "lockstep.failurePolicy" . | nindent 2 }}
  template:
    metadata:
      labels:
        {{- include "lockstep.labels" . | nindent 8 }}
        app.kubernetes.io/component: coordinator
        lockstep/revision: {{ quote .Release.Revision }}
    spec:
      {{- include "lockstep.pod" (list . .Values.coordinator) | nindent 6 }}
      containers:
        - name: coordinator
          {{- include "lockstep.container" (list . .Values.coordinator $ports.health) | nindent 10 }}
          command: [lockstep-coordinator]
          args:
            - --job=/job/job.json
            - --run-dir=/record/run
            - --listen=0.0.0.0:{{ $ports.grpc }}
            - --metrics-listen=0.0.0.0:{{ $ports.metrics }}
            - --health-listen=0.0.0.0:{{ $ports.health }}
            - --linger={{ .Values.coordinator.linger }}
            - --lock-timeout={{ add .Values.gracePeriodSeconds 120 }}s
            {{- if .Values.security.enabled }}
            - --tls-cert=/credentials/server.crt
            - --tls-key=/credentials/server.key
            - --tls-ca=/credentials/ca.crt
            - --worker-token-file=/credentials/worker-token
            - --operator-token-file=/credentials/operator-token
            {{- else }}
            - --insecure
            {{- end }}
            {{- range .Values.coordinator.extraArgs }}
            - {{ replace "$" "$$" . | quote }}
            {{- end }}
          env:
            - {name: LOCKSTEP_RUN_DIR, value: /record/run}
            {{- include "lockstep.clientEnv" (list . "127.0.0.1" "operator-token") | nindent 12 }}
          ports:
            - {name: grpc, containerPort: {{ $ports.grpc }}}
            - {name: metrics, containerPort: {{ $ports.metrics }}}
          resources: {{ toJson .Values.coordinator.resources }}
          volumeMounts:
            - {name: job, mountPath: /job, readOnly: true}
            - {name: record, mountPath: /record}
            {{- include "lockstep.mounts" . | nindent 12 }}
      volumes:
        - {name: job, configMap: {name: {{ $name }}-job}}
        - name: record
          persistentVolumeClaim:
            claimName: {{ .Values.storage.record.existingClaim | default (printf "%s-record" $name) | quote }}
        {{- $keys := list "ca.crt" "server.crt" "server.key" "client.crt" "client.key" "worker-token" "operator-token" }}
        {{- include "lockstep.volumes" (list . $keys) | nindent 8 }}
