# The production config on KubeRay. It needs the image from the Dockerfile, and a Secret `appellate` with the keys
# APPELLATE_API_KEY, APPELLATE_ADMIN_KEY and HF_TOKEN.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: appellate-state
spec:
  accessModes: [ReadWriteMany]  # during an upgrade, two heads share it; it must support file locks
  resources:
    requests: {storage: 10Gi}
---
# The Hugging Face cache. KubeRay replaces the worker pods when the head restarts, and new pods load from this volume.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: appellate-models
spec:
  accessModes: [ReadWriteMany]  # all pods share it; it must support file locks and symbolic links
  resources:
    requests: {storage: 100Gi}
---
# KubeRay creates its own Service, appellate-serve-svc, only once every model has loaded. This one reaches the head
# pods from the start, so that /health can say what is wrong. During an upgrade it reaches both clusters.
apiVersion: v1
kind: Service
metadata:
  name: appellate-heads
spec:
  selector: {app: appellate-head}
  publishNotReadyAddresses: true
  ports:
    - {name: serve, port: 8000}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: appellate
spec:
  rayClusterDeletionDelaySeconds: 660  # above limits.deadline_s, so that requests on the old cluster finish
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    logging_config:
      enable_access_log: false
    applications:
      - name: appellate
        import_path: graph:build
        args:
          config: /app/configs/production.yaml
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: {}
      template:
        metadata:
          labels: {app: appellate-head}
        spec:
          securityContext: {fsGroup: 1000}
          containers:
            - name: ray-head
              image: appellate:0.2.0
              envFrom: &secrets
                - secretRef: {name: appellate}
              env: &fast-path
                - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "660"}  # above limits.deadline_s
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                - {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "30"}
              ports:
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              resources:
                limits: {cpu: "4", memory: 8Gi}
              volumeMounts:
                - {name: state, mountPath: /app/state}
                - &models-mount {name: models, mountPath: /models}  # HF_HOME in the image
          volumes:
            - name: state
              persistentVolumeClaim: {claimName: appellate-state}
            - &models-volume
              name: models
              persistentVolumeClaim: {claimName: appellate-models}
    workerGroupSpecs:
      - groupName: l4
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
            securityContext: {fsGroup: 1000}
            containers:
              - &worker
                name: ray-worker
                image: appellate:0.2.0
                envFrom: *secrets
                env: *fast-path
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                volumeMounts: [*models-mount]
            volumes: [*models-volume]
      - groupName: l40s
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}
            securityContext: {fsGroup: 1000}
            containers: [*worker]
            volumes: [*models-volume]
