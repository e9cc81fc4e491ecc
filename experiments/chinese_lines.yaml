# Trains on about a thousand lines of printed Chinese. Most characters are rare in so few lines, so
# the model learns mostly from synthetic ones. These need a CJK font: install one (on Debian,
# fonts-noto-cjk), or set data.synthetic_fonts.
#   raytrain-ocr train experiments/chinese_lines.yaml data.train=... data.val=...
name: chinese-lines
model:
  name: svtrv2-nano
  strides: [[2, 1], [2, 2], [2, 1]]  # Square characters need only half as many CTC frames.
  dims: [32, 64, 128, 160]
  heads: [1, 2, 4, 5]
  out_dim: 160
data:
  train: chinese-lines/train.txt
  val: chinese-lines/val.txt
  augment: document
  synthetic_share: 0.7
  synthetic_samples: 24000
train: {steps: 2000, batch_size: 16}
optim: {name: muon, lr: 4.0e-3}
