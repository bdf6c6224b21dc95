# The image for rayjob.yaml. From the project's root:
#   docker build -f manifests/clusters/Dockerfile -t ovdkit .
FROM python:3.12-slim

# Triton compiles its launchers with gcc, and KubeRay's health checks call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /src/
COPY manifests /src/manifests
COPY corpus /src/corpus
COPY pipeline /src/pipeline
COPY trainer /src/trainer
RUN pip install --no-cache-dir '/src[s3]' 'ray[default]==2.61.*' && useradd --create-home --uid 1000 ray

USER ray
WORKDIR /home/ray
ENV RAY_USAGE_STATS_ENABLED=0
# Without this file, Ray probes cloud metadata addresses when it starts.
RUN echo '{}' > ray_bootstrap_config.yaml
# The models go into the image, so that pods need no internet.
RUN ovd-pipeline fetch vg_dedup && ovd-pipeline fetch demo
