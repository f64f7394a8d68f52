name: custom-task
model: {name: task.py:Rebuilding, rebuild_weight: 0.5}
data: {train: builtin:digits}
train: {epochs: 10, metric: val/accuracy}
optimizer: {lr: 5e-3}
schedule: cosine
