{{- $name := include "lockstep.name" . }}
{{- $resources := deepCopy .Values.workers.resources }}
{{- if .Values.workers.gpu }}
{{- $_ := merge $resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- end -}}
# The Job is indexed only so that each pod has its own back-off. Ranks come from the coordinator.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-workers-{{ .Release.Revision }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  completionMode: Indexed
  completions: {{ include "lockstep.workers" . }}
  parallelism: {{ include "lockstep.workers" . }}
  backoffLimitPerIndex: {{ int .Values.workers.backoffLimit }}
  maxFailedIndexes: {{ include "lockstep.spareWorkers" . }}
  # A worker exits with 0 only when the run is over, so a pod that is still pending need not start.
  successPolicy:
    rules: [{succeededCount: 1}]
  {{- include "lockstep.failurePolicy" . | nindent 2 }}
  template:
    metadata:
      labels:
        {{- include "lockstep.labels" . | nindent 8 }}
        app.kubernetes.io/component: worker
    spec:
      {{- include "lockstep.pod" (list . .Values.workers) | nindent 6 }}
      containers:
        - name: worker
          {{- include "lockstep.container" (list . .Values.workers .Values.workers.healthPort) | nindent 10 }}
          command: [lockstep-worker]
          args:
            - --address=$(POD_IP)
            - --health-listen=0.0.0.0:{{ .Values.workers.healthPort }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            # The driver keeps the kernels that it compiles here, since the home folder is read-only.
            - {name: CUDA_CACHE_PATH, value: /tmp/cuda-cache}
            {{- include "lockstep.clientEnv" (list . (printf "lockstep-%s" $name) "worker-token") | nindent 12 }}
            {{- range $key, $value := .Values.workers.nccl }}
            - name: {{ $key }}
              value: {{ kindIs "string" $value | ternary $value (int64 $value) | toString | replace "$" "$$" | quote }}
            {{- end }}
            {{- range .Values.workers.env }}
            - {{ toJson . }}
            {{- end }}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            {{- include "lockstep.mounts" . | nindent 12 }}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ .Values.workers.shmSize }}}}
        {{- $keys := list "ca.crt" "client.crt" "client.key" "worker-token" }}
        {{- include "lockstep.volumes" (list . $keys) | nindent 8 }}
