# Launches a cluster on your own machines, over SSH. Edit the five lines marked EDIT.
# Then run these commands in the project's folder:
#   ray up cluster/gpu.yaml
#   ray submit cluster/gpu.yaml experiments/svtr_tune.py
# docs/cluster.md says what the machines need.
cluster_name: raytrain-ocr
provider:
  type: local
  head_ip: 192.0.2.10  # EDIT
  worker_ips: [192.0.2.11, 192.0.2.12]  # EDIT
auth:
  ssh_user: ubuntu  # EDIT
  # Ray copies this key to the head node, so do not use it for anything else.
  ssh_private_key: ~/.ssh/raytrain_ocr  # EDIT
setup_commands:
  # The storage holds the runs. Use a shared folder at the same path on every node, or
  # s3://bucket/folder.
  - bash ~/.raytrain_ocr/setup.sh storage=/shared/runs  # EDIT

auth_mode: token
file_mounts:
  ~/.raytrain_ocr/project/raytrain_ocr: raytrain_ocr
  ~/.raytrain_ocr/project/experiments: experiments
  ~/.raytrain_ocr/project/pyproject.toml: pyproject.toml
  ~/.raytrain_ocr/project/README.md: README.md
  ~/.raytrain_ocr/setup.sh: cluster/setup.sh
cluster_synced_files: [~/.raytrain_ocr/versions.txt]  # The head's packages. See setup.sh.
rsync_exclude: [__pycache__]
head_start_ray_commands:
  - ray stop
  # With the newer autoscaler, `ray up` reports success but starts no workers.
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
