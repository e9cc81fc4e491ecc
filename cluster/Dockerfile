# The image for cluster/rayjob.yaml. In a checkout of raytrain-ocr:
#   docker build -f cluster/Dockerfile .
# Not the slim one: Triton and torch.compile need its compilers and Python's headers.
FROM python:3.11
COPY pyproject.toml README.md /project/
COPY raytrain_ocr /project/raytrain_ocr
COPY experiments /project/experiments
RUN pip install --no-cache-dir /project
ENV RAY_USAGE_STATS_ENABLED=0
# GKE mounts the NVIDIA driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
