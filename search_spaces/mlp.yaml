# The baseline: a multi-layer perceptron on scikit-learn's handwritten digits.
name: mlp
model: {name: mlp, hidden_size: 128}
data:
  train: builtin:digits
train:
  epochs: 9
sweep:
  trials: 24
  space:
    optimizer.lr: {loguniform: [1e-4, 1e-1]}
    schedule: {choice: [constant, cosine, one_cycle]}
    train.precision: {choice: [fp32, bf16]}
