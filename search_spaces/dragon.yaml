# Vision Dragon classifies scikit-learn's handwritten digits, in 2 or 3 steps over their patches.
name: dragon
model:
  name: dragon
  hidden_size: 48
  latent_size: 32
  patch_size: 4
  steps: 3
  min_steps: 2
  backprop_steps: 2
  augment: {crop: 0.8, flip: false, jitter: 0.2}
data:
  train: orchestrator.models.dragon.sample_data:digits
  kind: images
train:
  epochs: 36
  batch_size: 64
  eval_every: 2ep
optimizer: {name: adamw, lr: 5e-3, weight_decay: 0.05}
schedule: cosine
sweep:
  trials: 16
  space:
    optimizer.lr: {loguniform: [5e-4, 3e-2]}
    schedule: {choice: [constant, cosine, one_cycle]}
    train.precision: {choice: [fp32, bf16]}
