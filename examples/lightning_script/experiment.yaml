name: lightning
run: train.py
params: {checkpoints: "{trial.folder}"}
sweep:
  asha: {grace: 1}    # The script validates only a few times.
  trials: 4
  metric: val_loss
  space:
    params.lr: {loguniform: [1e-3, 1e-1]}
