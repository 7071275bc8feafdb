{{- $name := include "lockstep.name" . }}
{{- $role := .Values.coordinator }}
{{- $ports := $role.ports }}
{{- $native := not (include "lockstep.isExternal" .) }}
{{- $tls := include "lockstep.tlsFolder" . -}}
apiVersion: v1
kind: Service
metadata:
  name: lockstep-{{ $name }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  selector: {{- include "lockstep.selector" (list . "coordinator") | nindent 4 }}
  ports:
    - {name: grpc, port: {{ $ports.grpc }}}
    - {name: metrics, port: {{ $ports.metrics }}}
---
# The pod stays after the run's end, so that `lockstep status` and `lockstep export` still work there.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  replicas: 1
  {{- include "lockstep.strategy" . | nindent 2 }}
  selector:
    matchLabels: {{- include "lockstep.selector" (list . "coordinator") | nindent 6 }}
  template:
    metadata: {{- include "lockstep.podMetadata" (list . $role "coordinator" dict) | nindent 6 }}
    spec:
      {{- include "lockstep.daemonPod" (list . $role) | nindent 6 }}
      serviceAccountName: {{ include "lockstep.coordinatorAccount" . | quote }}
      automountServiceAccountToken: true
      containers:
        - name: coordinator
          {{- include "lockstep.container" (list . $role) | nindent 10 }}
          {{- include "lockstep.probes" $ports.health | nindent 10 }}
          command: [lockstep, steward]
          args:
            - --release={{ $name }}
            - --job=/job/job.json
            - --run-dir=/record/run
            - --pod-template=$(POD_TEMPLATE)
            {{- if $native }}
            - --max-restarts={{ int $role.backoffLimit }}
            {{- end }}
            - --health-listen=0.0.0.0:{{ $ports.health }}
            {{- if include "lockstep.ownsSecret" . }}
            - --credentials=/credentials
            {{- end }}
            - --
            - --listen=0.0.0.0:{{ $ports.grpc }}
            - --metrics-listen=[::]:{{ $ports.metrics }}
            {{- if $native }}
            - --linger={{ $role.linger }}
            {{- end }}
            # The pod before this one may be draining, with a longer grace period than this one's.
            - --lock-timeout=24h
            {{- if .Values.security.enabled }}
            - --tls-cert={{ $tls }}/server.crt
            - --tls-key={{ $tls }}/server.key
            - --tls-ca={{ $tls }}/ca.crt
            - --worker-token-file=/credentials/worker-token
            - --operator-token-file=/credentials/operator-token
            {{- else }}
            - --insecure
            {{- end }}
            {{- include "lockstep.extraArgs" $role | nindent 12 }}
          env:
            - {name: LOCKSTEP_RUN_DIR, value: /record/run}
            - name: POD_TEMPLATE
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['pod-template-hash']"}}
            {{- include "lockstep.roomEnv" . | nindent 12 }}
            {{- include "lockstep.clientEnv" (list . "127.0.0.1" "operator-token") | nindent 12 }}
            {{- include "lockstep.env" . | nindent 12 }}
          ports:
            - {name: grpc, containerPort: {{ $ports.grpc }}}
            - {name: metrics, containerPort: {{ $ports.metrics }}}
            - {name: health, containerPort: {{ $ports.health }}}
          resources: {{ toJson $role.resources }}
          volumeMounts:
            - {name: job, mountPath: /job}
            - {name: record, mountPath: /record}
            {{- include "lockstep.credentialMounts" . | nindent 12 }}
            {{- include "lockstep.mounts" . | nindent 12 }}
      volumes:
        - {name: job, emptyDir: {medium: Memory}}
        {{- include "lockstep.recordVolume" . | nindent 8 }}
        {{- include "lockstep.credentialVolumes" (list . "coordinator") | nindent 8 }}
        {{- include "lockstep.volumes" . | nindent 8 }}
