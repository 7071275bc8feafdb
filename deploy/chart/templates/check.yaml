{{- define "lockstep.checkPod" -}}
{{- $role := .Values.coordinator }}
{{- $wishes := dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" list ($role.affinity | default dict) }}
{{- range $key, $value := $role.nodeSelector }}
{{- $wishes = append $wishes (dict "matchExpressions" (list (dict "key" $key "operator" "In" "values" (list $value)))) }}
{{- end }}
{{- /* The job is in an annotation, since the release's ConfigMap still has the old one. */ -}}
metadata: {{- include "lockstep.podMetadata" (list . $role "check" (dict "lockstep/job" (include "lockstep.job" .))) | nindent 2 }}
spec:
  {{- include "lockstep.pod" (list . $role) | nindent 2 }}
  restartPolicy: Never
  serviceAccountName: {{ $role.serviceAccountName | default "default" | quote }}
  automountServiceAccountToken: false
  tolerations: {{ append ($role.tolerations | default list) (dict "key" "node.kubernetes.io/unschedulable" "operator" "Exists") | toJson }}
  affinity:
    # Only one node can mount the record's volume, so this pod goes where the coordinator is. If
    # there is none, the pod matches the term itself, which lets it go anywhere.
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {{- include "lockstep.labels" . | nindent 14 }}
            matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [coordinator, check]}]
    # These are only preferred, since the upgrade may be about to move the coordinator.
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        {{- range $wishes }}
        - {weight: 100, preference: {{ toJson . }}}
        {{- else }} []
        {{- end }}
  containers:
    - name: check
      {{- include "lockstep.container" (list . $role) | nindent 6 }}
      command: [lockstep, check]
      args:
        - --job=/job/job.json
        - --run-dir=/record/run
        {{- include "lockstep.extraArgs" $role | nindent 8 }}
      {{- with print (include "lockstep.roomEnv" .) (include "lockstep.env" .) }}
      env: {{- nindent 8 . }}
      {{- end }}
      # The coordinator's node may have little room left.
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits: {{ dig "limits" dict ($role.resources | default dict) | toJson }}
      volumeMounts:
        - {name: job, mountPath: /job}
        - {name: record, mountPath: /record}
        {{- include "lockstep.mounts" . | nindent 8 }}
  volumes:
    - name: job
      downwardAPI:
        items: [{path: job.json, fieldRef: {fieldPath: "metadata.annotations['lockstep/job']"}}]
    {{- include "lockstep.recordVolume" . | nindent 4 }}
    {{- include "lockstep.volumes" . | nindent 4 }}
{{- end }}

{{- if dig "upgradeCheck" true .Values.AsMap }}
{{- $pod := include "lockstep.checkPod" . }}
# Fails an upgrade whose job would be refused, before Helm or Argo CD changes anything else. To
# `kubectl apply` it is a plain Job, which cannot be changed, so its name follows its contents.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "lockstep.name" . }}-check-{{ sha256sum $pod | trunc 8 }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
  annotations:
    # A refused rollback would leave the release pending, which blocks every later upgrade.
    helm.sh/hook: pre-upgrade
    # A pod that is left behind, even a failed one, keeps the volume claims from being deleted.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
    helm.sh/hook-output-log-policy: hook-failed
    # Argo CD would run a pre-upgrade hook before its first sync too, when there are no volumes yet.
    argocd.argoproj.io/hook: Sync
    argocd.argoproj.io/hook-delete-policy: BeforeHookCreation,HookSucceeded
    argocd.argoproj.io/sync-wave: "-1"
spec:
  backoffLimit: 0
  # A pod that cannot pull its image would hold the record's volume on its node for ever.
  activeDeadlineSeconds: 3600
  ttlSecondsAfterFinished: 3600
  template: {{- $pod | nindent 4 }}
{{- end }}
