# A CPU run with Prometheus and Grafana, on one machine:
#   docker compose -f deploy/compose/compose.yaml up --build
# Then open http://localhost:3000. Only that port and Prometheus's leave the private network.
name: lockstep

services:
  coordinator:
    build: {context: ../.., dockerfile: deploy/Dockerfile, target: coordinator}
    command:
      - --job=/job.yaml
      - --run-dir=/record/run
      - --listen=0.0.0.0:7070
      - --metrics-listen=0.0.0.0:7071
      - --linger=2m
      - --insecure
    volumes: [./job.yaml:/job.yaml:ro, record:/record, shared:/shared]
    restart: on-failure:10
    stop_grace_period: 30s

  worker:
    build: {context: ../.., dockerfile: deploy/Dockerfile, target: worker-cpu}
    environment: {LOCKSTEP_COORDINATOR: "coordinator:7070"}
    volumes: [shared:/shared]
    deploy: {replicas: 2} # As the job's `parallel` needs. More are standbys.
    restart: on-failure:10
    stop_grace_period: 30s

  prometheus:
    image: prom/prometheus:v2.42.0
    ports: [127.0.0.1:9090:9090]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../chart/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    image: grafana/grafana:11.5.0
    ports: [127.0.0.1:3000:3000]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/lockstep.json
    volumes:
      - ./grafana-source.yaml:/etc/grafana/provisioning/datasources/lockstep.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/lockstep.yaml:ro
      - ../chart/files/dashboard.json:/dashboards/lockstep.json:ro

volumes:
  record:
  shared:
