apiVersion: 1
providers:
  - name: lockstep
    type: file
    options: {path: /dashboards}
