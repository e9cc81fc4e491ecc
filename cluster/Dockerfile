# The image for cluster/rayjob.yaml. In a checkout of raytrain-ocr:
#   docker build -f cluster/Dockerfile .
FROM python:3.11
COPY pyproject.toml README.md /project/
COPY raytrain_ocr /project/raytrain_ocr
COPY experiments /project/experiments
RUN pip install --no-cache-dir /project
ENV RAY_USAGE_STATS_ENABLED=0
