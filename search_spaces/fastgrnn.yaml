# FastGRNN reads scikit-learn's handwritten digits as 8 steps of 8 pixels. This is the demo.
name: fastgrnn
model: {name: fastgrnn, hidden_size: 48}
data:
  train: builtin:digits
  shape: [8, 8]
train:
  epochs: 27
  batch_size: 64
optimizer: {name: adamw, lr: 2e-2, weight_decay: 0.1}
schedule: cosine
sweep:
  trials: 16
  space:
    optimizer.lr: {loguniform: [2e-3, 1e-1]}
    schedule: {choice: [constant, cosine, one_cycle]}
    train.precision: {choice: [fp32, bf16]}
