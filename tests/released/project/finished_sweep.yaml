seed: 1
model: {name: mlp, hidden_size: 8}
data: {train: customers.csv, test: new_customers.csv, target: churn}
train: {epochs: 4, keep_checkpoints: 1}
scaling: {cpus_per_worker: 1}
sweep:
  trials: 6
  search: random
  asha: {grace: 1, reduction_factor: 2}
  concurrency: 1
  space:
    optimizer.lr: {loguniform: [2e-3, 5e-2]}
    model.hidden_size: {randint: [4, 8]}
    schedule: {choice: [constant, {name: cosine, warmup_steps: 2}]}
