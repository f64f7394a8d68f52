name: transformers
run: train.py
params: {output_dir: "{trial.folder}"}
sweep:
  asha: {grace: 1}    # The script validates only a few times.
  trials: 4
  metric: eval_loss
  space:
    params.lr: {loguniform: [1e-4, 3e-2]}
