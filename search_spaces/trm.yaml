# The Tiny Recursive Model learns to solve generated 6x6 Sudoku puzzles.
name: trm
model:
  name: trm
  mixer: mlp
  hidden_size: 32
  layers: 1
  expansion: 3
  h_cycles: 1
  l_cycles: 2
  max_steps: 4
  vocab_size: 8    # Padding, the blank and six digits.
data:
  train: orchestrator.models.sudoku:small_boards
  validation: 0.1
train:
  max_steps: 450
  batch_size: 16
  eval_every: 75
optimizer: {name: adamw, lr: 1e-2, weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 20}
sweep:
  trials: 9
  metric: val/accuracy    # The loss rises for a while, when halting has yet to be learnt.
  mode: max
  space:
    optimizer.lr: {loguniform: [2e-3, 3e-2]}
    schedule: {choice: [constant, cosine, wsd]}
    train.precision: {choice: [fp32, bf16]}
