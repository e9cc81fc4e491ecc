name: svtr
storage: runs
seed: 0
model:
  name: svtrv2-nano
  image:
    sizes:
    - [16, 32]
    - [16, 64]
    fit: stretch
    resample: auto
    rotate_tall: auto
    scale: 1.0
    widen: 1.0
    channels: 1
    normalize: standard
  tokenizer: characters
  direction: auto
  bidi: true
  normalize_labels: true
  dims: [8, 16]
  depths: [1, 1]
  heads: [1, 2]
  mixers: [residual, global]
  windows:
  - [3, 3]
  - [3, 3]
  strides:
  - [2, 1]
  norm: pre
  positions: false
  head: pool
  out_dim: 16
  context_dim: 256
  context_depth: 2
  rectifier: null
  frames: null
  mlp_ratio: 2.0
  drop_path: 0.0
  dropout: 0.0
  guidance: 0.0
  beam: auto
  ngram: 2
  ngram_weight: 0.35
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
  join: 0.0
  cache_gib: 2.0
  max_unreadable: 0.05
  corpus: null
  lexicon: words.txt
  synthetic_samples: 16000
  synthetic_share: 0.0
  synthetic_style: document
  synthetic_fonts: [bundled, system]
train: {epochs: 30, steps: 300, batch_size: 10, micro_batch_size: auto, precision: auto,
  compile: auto, graph: true, ema: 0.9, refine: 0.0, freeze_batch_norm: false, init_from: null,
  metric: cer, log_every: 100, validate_every: 300, checkpoint_minutes: 10.0}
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
