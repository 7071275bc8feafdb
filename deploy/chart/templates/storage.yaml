{{- range $role, $mode := dict "record" "ReadWriteOnce" "shared" "ReadWriteMany" }}
{{- $volume := get $.Values.storage $role }}
{{- if and (or (eq $role "record") (include "lockstep.hasShared" $)) (not $volume.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "lockstep.name" $ }}-{{ $role }}
  labels: {{- include "lockstep.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    {{- if dig "upgradeCheck" true $.Values.AsMap }}
    # The check of the job mounts this, so they come in one wave.
    argocd.argoproj.io/sync-wave: "-1"
    {{- end }}
spec:
  accessModes: [{{ $mode }}]
  {{- with $volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $volume.size }}}
{{- end }}
{{- end }}
