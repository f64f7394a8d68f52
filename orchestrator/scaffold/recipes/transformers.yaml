# Fine-tuning with LoRA.
settings:
  train.batch_size: 16
  optimizer.lr: 2.0e-3
  schedule: {name: cosine, warmup_steps: "10%"}
  sweep.trials: 6
  sweep.space.optimizer.lr: {loguniform: [3.0e-4, 1.0e-2]}

by_size:
  - {below: 2000, settings: {train.epochs: 6}}
  - {settings: {train.epochs: 3}}
