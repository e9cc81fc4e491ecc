# Trains on a few hundred labelled lines, plus synthetic lines that imitate their text.
# It takes 7 to 15 minutes on two CPU cores.
#   raytrain-ocr train experiments/few_labels.yaml data.train=... data.val=...
name: few-labels
model:
  name: svtrv2-nano
  image: {widen: 0.75}  # Narrower images train faster. For narrow fonts, set this to 1.
data:
  train: lines/train.txt
  augment: document
  synthetic_share: 0.75
  synthetic_samples: 50000
train: {steps: 8000, batch_size: 32}
optim: {name: muon, lr: 6.0e-3}
