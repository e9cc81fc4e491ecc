# Fine-tunes a pretrained recogniser on your own labels, from about a hundred lines up.
#   raytrain-ocr train experiments/finetune.yaml data.train=my/labels.txt
# The network, the optimizer and the learning rate follow from train.init_from.
# For formulas, add train.init_from=texteller.
name: finetune
data:
  train: lines/train.txt
train:
  init_from: ppocrv6-small
  steps: auto
  batch_size: 8
tune:
  trials: 6
  space:
    optim.lr: auto  # A range that suits the base and the optimizer.
    optim.momentum: {uniform: [0.8, 0.95]}
