name: sklearn
run: fit.py:accuracy
sweep:
  trials: 6
  search: tpe
  metric: val/accuracy
  space:
    params.penalty: {loguniform: [0.1, 100]}
    params.gamma: {loguniform: [1e-4, 1e-2]}
