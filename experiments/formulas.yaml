# Formulas to LaTeX on one GPU, with pix2tex's transformer sizes. It has not yet run on a GPU.
#   raytrain-ocr train experiments/formulas.yaml data.train=... data.val=...
name: formulas
model:
  name: vit-hybrid
  # Patches of 8 pixels: the CTC guide needs at least one for each token.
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
