# From the root of a checkout: docker build -f configs/cluster/Dockerfile -t appellate .
FROM python:3.11-slim-bookworm

# KubeRay's probes call wget, and torch compiles some GPU kernels on first use.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md graph.py serve_config.yaml /source/
COPY deployments /source/deployments
COPY configs /source/configs
RUN pip install --no-cache-dir -c /source/constraints.txt /source \
    && useradd --create-home --uid 1000 appellate \
    && appellate init /app \
    && sed -i 's/host: 127.0.0.1/host: 0.0.0.0/' /app/serve_config.yaml \
    && sed -i '1i require_api_key: true' /app/configs/default.yaml \
    && install -d -o appellate /app/state /models

USER 1000
WORKDIR /app
ENV HF_HOME=/models RAY_USAGE_STATS_ENABLED=0
# Some clusters, such as GKE, mount the NVIDIA driver here and leave it to the image to look for it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=/usr/local/nvidia/bin:$PATH
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME ["/app/state", "/models"]
EXPOSE 8000
STOPSIGNAL SIGINT
CMD ["serve", "run", "serve_config.yaml"]
