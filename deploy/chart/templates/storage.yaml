{{- range $role, $mode := dict "record" "ReadWriteOnce" "shared" "ReadWriteMany" }}
{{- $volume := get $.Values.storage $role }}
{{- if not $volume.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "lockstep.name" $ }}-{{ $role }}
  labels: {{- include "lockstep.labels" $ | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ $mode }}]
  {{- with $volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $volume.size }}}
{{- end }}
{{- end }}
