name: script
run: train.py
params: {width: 32, save_to: "{trial.folder}/model.pt"}
metrics: {val/loss: 'valid loss (\S+)'}
sweep:
  trials: 6
  space:
    params.lr: {loguniform: [1e-3, 1e-1]}
