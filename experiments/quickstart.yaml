# Trains a small SVTRv2 on synthetic text. To train on your own images, add these arguments:
#   data.train=my/train.txt data.val=my/val.txt
name: quickstart
model: {name: svtrv2-nano}
data: {train: synthetic, synthetic_style: plain}
train: {steps: 600, batch_size: 32}
optim: {name: muon, lr: 5.0e-3}
tune:
  trials: 6
  space:
    optim.lr: {loguniform: [1.0e-3, 3.0e-2]}
    optim.momentum: {uniform: [0.8, 0.95]}
