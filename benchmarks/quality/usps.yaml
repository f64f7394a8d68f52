# FastGRNN on the USPS digits, as 16 steps of 16 pixels. run.py puts in the real paths.
# The settings were chosen on a fifth of the training rows; this run then trains on all of them.
name: usps
model: {name: fastgrnn, hidden_size: 32}
data:
  train: usps/train.npz
  validation: 0
  test: usps/test.npz
  normalize: false    # The pixels already lie in [0, 1].
train:
  epochs: 150
  batch_size: 100
  log_every: 1ep
optimizer: {name: adamw, lr: 0.02, weight_decay: 0.2}
schedule: cosine
