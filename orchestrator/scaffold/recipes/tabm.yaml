# ASHA first judges a trial after this share of its epochs, rounded down.
grace_share: 0.34

settings:
  sweep.space.optimizer.lr: {loguniform: [1.5e-3, 6.0e-3]}

# A small table needs members that differ more, and a large one can afford finer embeddings.
by_size:
  - below: 10000
    settings:
      model.members: 16
      model.member_scale: 10
      model.dropout: 0
      model.column_dropout: 0.1
      sweep.space.model.column_dropout: {uniform: [0.05, 0.25]}
      sweep.space.model.bin_scale: {loguniform: [1, 10]}
  - settings:
      model.value_scale: 10
      sweep.space.model.dropout: {uniform: [0.0, 0.3]}
      sweep.space.model.bin_scale: {loguniform: [1, 10]}
      sweep.space.model.value_scale: {choice: [0, 10, 30]}
