# Trains on lines from scanned receipts, in less than ten minutes on two CPU cores.
#   raytrain-ocr train experiments/receipts.yaml data.train=... data.val=...
name: receipts
model:
  name: svtrv2-nano
  image: {widen: 0.75}  # Receipt fonts are wide, and 25% less width is 25% less computation.
data:
  train: receipts/train.txt
  val: receipts/val.txt
  augment: document
  synthetic_share: 0.3
train: {steps: 4400, batch_size: 32}
optim: {name: muon, lr: 5.0e-3}
