seed: 7
model: {name: "net.py:Net", width: 6}
data: {train: customers.csv, test: new_customers.csv, target: churn}
train:
  epochs: 6
  save_every: 4    # So that the last checkpoint lies inside an epoch.
  grad_accum_steps: 2
  ema_decay: 0.9
  callbacks: [{name: "hooks.py:Tally"}]
optimizer: {name: adamw, lr: 2e-2}
schedule: {name: cosine, warmup_steps: 3}
scaling: {cpus_per_worker: 1}
