# TRM on 9x9 boards with 30 blanks. sudoku.py makes the boards and puts in their paths.
# The settings were chosen on the validation boards.
name: sudoku
model:
  name: trm
  mixer: mlp
  hidden_size: 32
  layers: 1
  expansion: 3
  h_cycles: 1
  l_cycles: 2
  max_steps: 4
  eval_steps: 8
data:
  train: boards/train
  validation: boards/validation
  test: boards/test
train:
  max_steps: 4000
  batch_size: 16
  eval_every: 500
  log_every: 100
  metric: val/exact_accuracy
  mode: max
optimizer: {name: adamw, lr: 6e-3, weight_decay: 0.1, betas: [0.9, 0.95]}
schedule: {name: wsd, warmup_steps: 3%, decay_steps: 1600}
