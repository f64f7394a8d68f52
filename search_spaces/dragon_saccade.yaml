# Vision Dragon learns where to look, in three glimpses of generated images with one small shape.
name: dragon_saccade
model:
  name: dragon
  objectives: [saccade, supervised]
  hidden_size: 32
  latent_size: 16
  patch_size: 6
  steps: 3
data:
  train: orchestrator.models.dragon.sample_data:generated_shapes
  kind: images
train:
  epochs: 14
  batch_size: 16
  eval_every: 2ep
optimizer: {name: adamw, lr: 1e-2}
schedule: {name: cosine, warmup_steps: 50}
sweep:
  trials: 8
  space:
    optimizer.lr: {loguniform: [1e-3, 2e-2]}
    schedule: {choice: [constant, cosine, linear]}
    train.precision: {choice: [fp32, bf16]}
