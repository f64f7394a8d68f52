settings:
  sweep.space.model.hidden_size: {choice: [32, 128, 256]}
  sweep.space.model.dropout: {uniform: [0.0, 0.4]}
