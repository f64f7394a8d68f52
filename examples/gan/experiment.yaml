name: gan
run: gan.py:train
sweep:
  trials: 6
  metric: val/distance
  mode: min
  space:
    params.generator_lr: {loguniform: [3e-4, 1e-2]}
    params.critic_lr: {loguniform: [1e-3, 1e-2]}
