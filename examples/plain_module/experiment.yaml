name: plain-module
model: {name: net.py:Net, width: 64}
data: {train: builtin:breast_cancer, test: 0.15}
train: {epochs: 9}
sweep:
  trials: 12
  space:
    optimizer.lr: {loguniform: [1e-4, 1e-1]}
    model.width: {choice: [16, 64, 256]}
    model.dropout: {uniform: [0, 0.5]}
