# ASHA pauses these trials and promotes the best. For PBT, run it with sweep.scheduler=pbt.
name: resumable
run: train.py
resumable: true
sweep:
  trials: 8
  space:
    params.lr: {loguniform: [1e-3, 1e-1]}
