name: vit
storage: runs
seed: 0
model:
  name: vit-hybrid
  image:
    sizes:
    - [16, 32]
    - [16, 64]
    fit: keep
    resample: auto
    rotate_tall: null
    scale: 1.0
    widen: 1.0
    channels: 1
    normalize: standard
  tokenizer: characters
  direction: ltr
  stem: [8]
  backbone: []
  patch: 4
  dim: 16
  heads: 2
  head_dim: 8
  encoder_depth: 1
  decoder_depth: 1
  mlp_ratio: 1.0
  max_tokens: 12
  drop_path: 0.0
  label_smoothing: 0.1
  ctc_weight: 0.3
  beam: 1
data:
  train: [shards]
  val: [shards]
  root: null
  format: null
  columns: null
  encoding: utf-8
  dictionary: null
  dictionary_encoding: utf-8
  space: auto
  augment: none
  max_unreadable: 0.05
  synthetic_samples: 16000
train: {epochs: 30, steps: 300, batch_size: 10, micro_batch_size: auto, precision: auto,
  compile: auto, freeze_batch_norm: false, init_from: null, metric: cer, log_every: 100,
  validate_every: 300, checkpoint_minutes: 10.0}
optim: {name: muon, lr: 0.02, momentum: 0.9, beta2: 0.99, weight_decay: auto, clip: 5.0,
  schedule: cosine, warmup: 0.1, decay_every: 0.3, decay_factor: 0.1}
cluster: {workers: auto, device: cpu, cpus_per_worker: auto, gpus_per_worker: 1.0,
  autoscale: false, max_failures: 3}
tracking: {uri: null, experiment: null}
tune:
  trials: 16
  space:
    optim.lr:
      loguniform: [0.0001, 0.01]
    optim.momentum:
      uniform: [0.8, 0.99]
  concurrency: auto
  prune_after: 0.25
  prune_factor: 2.0
