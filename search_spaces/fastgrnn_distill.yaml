# A small, low-rank FastGRNN learns the digits from a kernel classifier's probabilities.
name: fastgrnn_distill
model: {name: fastgrnn, hidden_size: 32, u_rank: 16}
data:
  train: orchestrator.models.sample_data:taught_digits
  validation: orchestrator.models.sample_data:held_out_digits
  target: target
  problem: classification
  shape: [8, 8]
  # Each column belongs to the class that ends its name.
  soft_targets: [teacher_0, teacher_1, teacher_2, teacher_3, teacher_4,
                 teacher_5, teacher_6, teacher_7, teacher_8, teacher_9]
train:
  epochs: 36
  batch_size: 64
  # To learn from a model that you trained, remove soft_targets and add `teacher: runs/big`.
  # Train the teacher on the same split, or the student's validation scores will flatter it.
  distill: {temperature: 2, alpha: 0.5}
optimizer: {name: adamw, lr: 2e-2, weight_decay: 0.05}
schedule: cosine
sweep:
  trials: 16
  space:
    optimizer.lr: {loguniform: [3e-3, 1e-1]}
    schedule: {choice: [constant, cosine, one_cycle]}
    train.precision: {choice: [fp32, bf16]}
