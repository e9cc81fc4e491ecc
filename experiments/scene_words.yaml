# Trains on words cropped from photographs. It takes minutes on a CPU.
#   raytrain-ocr train experiments/scene_words.yaml data.train=... data.val=...
name: scene-words
model:
  name: svtrv2-nano
  image: {rotate_tall: 1.5}
data:
  train: scene-words/train.txt
  val: scene-words/val.txt
  augment: scene
  synthetic_style: scene
  synthetic_share: 0.5
  synthetic_samples: 40000
train: {steps: 4000, batch_size: 32}
optim: {name: muon, lr: 4.0e-3}
