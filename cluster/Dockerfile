# This is the image for cluster/rayjob.yaml. Build it in a checkout of raytrain-ocr:
#   docker build -f cluster/Dockerfile .
# The slim base image is not enough: Triton and torch.compile need compilers and Python's headers.
FROM python:3.11
COPY pyproject.toml README.md /project/
COPY raytrain_ocr /project/raytrain_ocr
COPY experiments /project/experiments
RUN pip install --no-cache-dir /project
ENV RAY_USAGE_STATS_ENABLED=0
# GKE mounts the NVIDIA driver here, but does not add it to the search paths.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
