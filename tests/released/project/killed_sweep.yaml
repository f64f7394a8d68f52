seed: 1
model: {name: mlp, hidden_size: 4}
data: {train: customers.csv, target: churn}
train: {epochs: 4, keep_checkpoints: 1, callbacks: [{name: "hooks.py:Tally"}]}
optimizer: {name: sgd, momentum: 0.5}
scaling: {cpus_per_worker: 1}
sweep:
  trials: 14
  search: tpe
  asha: {grace: 1, reduction_factor: 2}
  concurrency: 1
  space:
    optimizer.lr: {loguniform: [1e-2, 3e-1]}
    optimizer.momentum: {uniform: [0.1, 0.8]}
    model.hidden_size: {choice: [4, 6]}
