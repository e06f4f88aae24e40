# From the top of the repository: docker build -f cluster/Dockerfile -t raydl .
# One image serves CPU and GPU nodes: the wheels of torch and DALI bring their CUDA libraries.
FROM python:3.11-slim-bookworm

# g++ builds the kernels, KubeRay's probes use wget, and Ray's cluster launcher uses rsync and ssh.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ make openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# The sources stay out of /app, where they would hide the installed raydl and its kernels.
WORKDIR /src
COPY pyproject.toml README.md ./
COPY csrc csrc
COPY raydl raydl
RUN pip install --no-cache-dir . "ray[default]==2.61.0" boto3

WORKDIR /app
COPY cluster/loopback.py cluster/
COPY examples examples

RUN useradd --create-home --uid 1000 ray
USER 1000
# A GPU's hardware JPEG engine needs the driver's video libraries.
ENV PYTHONPATH=/app \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,video

# If the kernels do not compile, pip installs raydl without them. That must fail the build.
RUN python -c "import raydl._native"
