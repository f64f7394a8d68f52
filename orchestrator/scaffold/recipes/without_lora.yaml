# On top of transformers.yaml: pretrained weights that all train need a far lower rate.
settings:
  optimizer.lr: 5.0e-5
  sweep.space.optimizer.lr: {loguniform: [1.0e-5, 2.0e-4]}
