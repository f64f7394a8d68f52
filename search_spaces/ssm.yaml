# The selective SSM forecasts a day of three generated hourly series from the week before.
name: ssm
model: {name: ssm, hidden_size: 32, num_layers: 1, patch_size: 24, dropout: 0.1}
data:
  train: orchestrator.models.sample_data:generated_loads
  window: 168
  horizon: 24
train:
  epochs: 9
  batch_size: 64
sweep:
  trials: 12
  space:
    optimizer.lr: {loguniform: [3e-4, 3e-2]}
    schedule: {choice: [constant, cosine, one_cycle]}
    train.precision: {choice: [fp32, bf16]}
