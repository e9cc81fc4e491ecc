# Trains a small, fast model from a few hundred labels and thousands of unlabelled lines.
# A pretrained teacher is fine-tuned on your labels first, and then labels the other lines.
# With 500 and 6,000 lines, it takes about 15 minutes on two CPU cores.
#   raytrain-ocr train experiments/distill.yaml data.train=my/labels.txt data.unlabelled=my/scans
name: distill
model:
  name: svtrv2-nano
  image: {widen: 0.75}  # Narrower images train faster. For narrow fonts, set this to 1.
data:
  train: lines/train.txt
  unlabelled: lines/unlabelled
  augment: document
  synthetic_share: 0.4
  synthetic_samples: 50000
train: {steps: 12000, batch_size: 32}
optim: {name: muon, lr: 5.0e-3}
