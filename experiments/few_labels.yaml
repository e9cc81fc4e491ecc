# A few hundred labelled lines, and synthetic ones written after them; twenty minutes on two cores.
#   raytrain-ocr train experiments/few_labels.yaml data.train=... data.val=...
name: few-labels
model:
  name: svtrv2-nano
  image: {widen: 0.75}
data:
  train: lines/train.txt
  augment: document
  synthetic_share: 0.8
  synthetic_samples: 40000
train: {steps: 10000, batch_size: 32}
optim: {name: muon, lr: 4.0e-3}
