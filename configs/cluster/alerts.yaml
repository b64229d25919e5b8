# Prometheus alert rules. Add this file to `rule_files`.
groups:
  - name: appellate
    rules:
      - alert: AppellateModelDown
        expr: max by (model) (ray_appellate_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model }} cannot answer; GET /health says why"}
      - alert: AppellateSilent
        expr: absent(ray_appellate_up)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No router reports metrics"}
      - alert: AppellateTaskSilent
        expr: max by (model, task) (ray_appellate_task_configured) unless max by (model, task) (ray_appellate_task_status)
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "No status is reported for {{ $labels.task }}, so a drift would go unseen"}
      - alert: AppellateErrors
        expr: sum by (model) (rate(ray_appellate_requests_total{status=~"5.."}[5m])) / sum by (model) (rate(ray_appellate_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of requests to {{ $labels.model }} fail"}
      - alert: AppellateOverloaded
        expr: sum by (model) (rate(ray_appellate_requests_total{status="429"}[5m])) / sum by (model) (rate(ray_appellate_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} refuses over 5% of requests; add replicas"}
      - alert: AppellateDrift
        expr: max by (model, task) (ray_appellate_task_status{status="drift"}) == 1
        labels: {severity: critical}
        annotations: {summary: "The certificate of {{ $labels.task }} no longer holds; calibrate on new rows"}
      - alert: AppellateCertificateUnusable
        expr: max by (model, task, status) (ray_appellate_task_status{status=~"stale_certificate|audit_unavailable"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "All of {{ $labels.task }} escalates: {{ $labels.status }}"}
