# Vision Dragon learns the digits without labels, by LeJEPA and reconstruction; a probe reads them.
name: dragon_lejepa
model:
  name: dragon
  objectives: [lejepa, recon, probe]
  hidden_size: 48
  latent_size: 32
  patch_size: 4
  steps: 2
  augment: {crop: 0.7, flip: false, jitter: 0.2}
  lejepa: {projection_size: 16, directions: 16}
  recon: {mask_ratio: 0.25}
data:
  train: orchestrator.models.dragon.sample_data:digits
  kind: images
train:
  epochs: 45
  batch_size: 64
  eval_every: 5ep
optimizer: {name: adamw, lr: 5e-3, weight_decay: 0.05}
schedule: cosine
sweep:
  trials: 8
  metric: val/probe_acc
  mode: max
  space:
    optimizer.lr: {loguniform: [1e-3, 2e-2]}
    schedule: {choice: [constant, cosine, one_cycle]}
    train.precision: {choice: [fp32, bf16]}
