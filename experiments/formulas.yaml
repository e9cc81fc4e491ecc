# Trains a formula-to-LaTeX model on one GPU, with the transformer dimensions of pix2tex.
#   raytrain-ocr train experiments/formulas.yaml data.train=... data.val=...
name: formulas
model:
  name: vit-hybrid
  # The patches are small because the CTC loss needs at least one patch for each token.
  backbone: [2, 3]
  patch: 8
  max_tokens: 256
  ctc_weight: 0.3
  drop_path: 0.1
  beam: 3
data:
  train: formulas/train.txt
  val: formulas/val.txt
train: {epochs: 25, batch_size: 64, metric: bleu}
optim: {name: muon, lr: 2.0e-3, warmup: 0.03, clip: 1.0}
