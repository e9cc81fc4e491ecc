# Launches a cluster on AWS, with a permanent head node and spot GPU workers that scale with the
# trials. This file is valid under Ray's schema, but has never been launched.
# Edit the lines marked EDIT, and see docs/cluster.md.
cluster_name: raytrain-ocr
max_workers: 8
idle_timeout_minutes: 10
provider:
  type: aws
  region: us-west-2  # EDIT
  cache_stopped_nodes: false
auth: {ssh_user: ubuntu}
head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &machine
      InstanceType: m6i.2xlarge
      ImageId: ami-00000000000000000  # EDIT: Ubuntu 24.04 with the NVIDIA driver.
      # Without your own security group, Ray creates one that opens SSH to the whole internet.
      # Yours must allow all traffic between its members, and SSH from your address only.
      SecurityGroupIds: [sg-00000000000000000]  # EDIT
      # This profile needs access to the bucket, and permission to start workers.
      IamInstanceProfile: {Name: raytrain-ocr-head}  # EDIT
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, Encrypted: true}}]
  spot-gpu:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      <<: *machine
      InstanceType: g6.2xlarge
      IamInstanceProfile: {Name: raytrain-ocr-worker}  # EDIT: needs access to the bucket.
      InstanceMarketOptions: {MarketType: spot}
setup_commands:
  - sudo apt-get update -q && sudo apt-get install -qy python3-venv python3-dev g++
  - >-  # EDIT the bucket.
    bash ~/.raytrain_ocr/setup.sh storage=s3://my-bucket/runs
    cluster.autoscale=true cluster.device=gpu tune.concurrency=8

auth_mode: token
file_mounts:
  ~/.raytrain_ocr/project/raytrain_ocr: raytrain_ocr
  ~/.raytrain_ocr/project/experiments: experiments
  ~/.raytrain_ocr/project/pyproject.toml: pyproject.toml
  ~/.raytrain_ocr/project/README.md: README.md
  ~/.raytrain_ocr/setup.sh: cluster/setup.sh
cluster_synced_files: [~/.raytrain_ocr/versions.txt]  # The head's packages. See setup.sh.
rsync_exclude: [__pycache__]
head_setup_commands: [python -m pip install --quiet boto3]
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
