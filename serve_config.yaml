# Start with: serve run serve_config.yaml
http_options:
  host: 127.0.0.1
  port: 8000

# Serve's fast request path. It applies when the cluster's Serve controller is created.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_HA_PROXY: "1"  # Linux only
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "1"
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "660"  # above limits.deadline_s, so that streams outlive a reload
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"  # a frozen replica gives up its GPU at once
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "30"  # the default of 5 s fails start-up on a busy machine
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: deployments.serving.controller.on_start  # checks ports, stops in order

logging_config:
  enable_access_log: false

applications:
  - name: appellate
    import_path: graph:build
    args:
      config: configs/default.yaml  # or configs/production.yaml, on a GPU cluster
