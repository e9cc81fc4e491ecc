# Trains a small formula-to-LaTeX model in 8 to 20 minutes on two CPU cores.
#   raytrain-ocr train experiments/formulas_cpu.yaml data.train=... data.val=...
name: formulas-cpu
model:
  name: vit-hybrid
  stem: [16, 48, 96]
  backbone: []
  patch: 8
  dim: 128
  heads: 4
  head_dim: 32
  encoder_depth: 1
  decoder_depth: 2
  mlp_ratio: 1.5
  max_tokens: 200
  ctc_weight: 0.3
  beam: 3
  image:
    # On a CPU, padding costs time but extra shapes do not, so there are many size buckets.
    scale: 0.95
    sizes: [
      [24, 96], [24, 128], [24, 160], [24, 192], [24, 232], [24, 280], [24, 344],
      [24, 464], [32, 128], [32, 192], [32, 256], [32, 336], [32, 464], [40, 128],
      [40, 160], [40, 192], [40, 224], [40, 256], [40, 288], [40, 328], [40, 376],
      [40, 464], [48, 176], [48, 240], [48, 304], [48, 376], [48, 464], [64, 280],
      [64, 464], [128, 464],
    ]
data:
  train: formulas/train.txt
  val: formulas/val.txt
  augment: none
train: {steps: 3600, batch_size: 16, metric: bleu, validate_every: 1800}
optim: {name: muon, lr: 4.0e-3, warmup: 0.03, clip: 1.0}
