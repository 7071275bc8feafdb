{{- if not (include "lockstep.isExternal" .) }}
{{- $name := include "lockstep.name" . }}
{{- $role := .Values.workers }}
{{- $perPod := include "lockstep.perPod" . -}}
# There is no `replicas`: the steward in the coordinator's pod sets it, and to 0 at the run's end. So
# neither Helm nor a GitOps controller takes the GPUs back for a run that is over.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-workers
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  {{- include "lockstep.strategy" . | nindent 2 }}
  selector:
    matchLabels: {{- include "lockstep.selector" (list . "worker") | nindent 6 }}
  template:
    metadata: {{- include "lockstep.podMetadata" (list . $role "worker" dict) | nindent 6 }}
    spec:
      {{- include "lockstep.daemonPod" (list . $role) | nindent 6 }}
      serviceAccountName: {{ $role.serviceAccountName | default "default" | quote }}
      automountServiceAccountToken: false
      containers:
        - name: worker
          {{- include "lockstep.container" (list . $role) | nindent 10 }}
          {{- include "lockstep.probes" $role.healthPort | nindent 10 }}
          command: [lockstep, workers]
          args:
            - --count={{ $perPod }}
            - --stay
            - --max-restarts={{ int $role.backoffLimit }}
            - --health-listen=0.0.0.0:{{ $role.healthPort }}
            - --
            - --address=$(POD_IP)
            {{- include "lockstep.extraArgs" $role | nindent 12 }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: LOCKSTEP_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            # The driver keeps the kernels that it compiles here, since the home folder is read-only.
            - {name: CUDA_CACHE_PATH, value: /tmp/cuda-cache}
            {{- include "lockstep.clientEnv" (list . (printf "lockstep-%s" $name) "worker-token") | nindent 12 }}
            {{- include "lockstep.env" . | nindent 12 }}
            {{- range $key, $value := $role.nccl }}
            - name: {{ $key }}
              value: {{ kindIs "string" $value | ternary $value (int64 $value) | toString | replace "$" "$$" | quote }}
            {{- end }}
            {{- range $role.env }}
            - {{ toJson . }}
            {{- end }}
          # With hostNetwork, this keeps two pods that want one port off the same node.
          ports: [{name: health, containerPort: {{ $role.healthPort }}}]
          resources: {{ include "lockstep.workerResources" . }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            {{- include "lockstep.credentialMounts" . | nindent 12 }}
            {{- include "lockstep.mounts" . | nindent 12 }}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $role.shmSize | default (printf "%sGi" $perPod) }}}}
        {{- include "lockstep.credentialVolumes" (list . "worker") | nindent 8 }}
        {{- include "lockstep.volumes" . | nindent 8 }}
{{- end }}
