# Every recipe starts from this one. Of `by_size`, the first entry that fits the number of
# training rows applies.
settings:
  train: {}
  optimizer: {name: adamw, lr: 3.0e-3}
  schedule: cosine
  sweep.trials: 12
  sweep.search: bayes
  sweep.space.optimizer.lr: {loguniform: [1.0e-4, 3.0e-2]}

# Small data gets small batches and more epochs, so that any size gets enough updates.
by_size:
  - {below: 500, settings: {train.epochs: 30, train.batch_size: 32}}
  - {below: 2000, settings: {train.epochs: 24, train.batch_size: 64}}
  - {below: 10000, settings: {train.epochs: 24, train.batch_size: 128}}
  - {below: 40000, settings: {train.epochs: 8, train.batch_size: 256}}
  - {settings: {train.epochs: 6, train.batch_size: 512}}
