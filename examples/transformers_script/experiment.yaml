name: transformers
run: train.py
params: {output_dir: "{trial.folder}"}
sweep:
  trials: 4
  metric: eval_loss
  space:
    params.lr: {loguniform: [1e-4, 3e-2]}
