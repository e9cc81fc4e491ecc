# Formulas to LaTeX with a small hybrid, in twenty minutes on two cores.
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
    sizes: [
      [24, 128], [24, 192], [24, 256], [24, 352], [24, 496],
      [40, 128], [40, 176], [40, 224], [40, 272], [40, 320], [40, 384], [40, 496],
      [48, 160], [48, 224], [48, 288], [48, 368], [48, 496],
      [64, 256], [64, 496], [136, 496],
    ]
data:
  train: formulas/train.txt
  val: formulas/val.txt
  augment: none
train: {steps: 3750, batch_size: 16, metric: bleu, validate_every: 1250}
optim: {name: muon, lr: 4.0e-3, warmup: 0.03, clip: 1.0}
