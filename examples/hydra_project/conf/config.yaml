defaults:
  - model: fourier
  - _self_

epochs: 9
optim:
  lr: 0.3
  weight_decay: 1.0e-4
