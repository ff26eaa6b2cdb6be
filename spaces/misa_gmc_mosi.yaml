# MISA-GMC on CMU-MOSI in 8 epochs, with warm-up and decay: the search of docs/results.md.
# Each range includes the paper's value.
# Pruning is disabled: with learning-rate decay, early epochs predict the final score poorly.
model: misa_gmc
metric: mae
preset: mosi
trials: 20
prune: false
fixed:
  train.max_epochs: 8
  train.warmup: 0.1
  train.decay: linear
space:
  train.encoder_lr: {low: 2.0e-5, high: 1.5e-4, log: true}
  train.lr:         {low: 5.0e-5, high: 4.0e-4, log: true}
  train.loss:       [mse, l1]
  text.dropout:     {low: 0.0, high: 0.15}
  head.dropout:     {low: 0.0, high: 0.3}
  recon.weight:     {low: 0.02, high: 1.0, log: true}
  diff.weight:      {low: 0.01, high: 0.3, log: true}
  gate.weight:      {low: 0.02, high: 0.5, log: true}
  moco.weight_min:  {low: 0.0, high: 0.05}
  moco.weight_max:  {low: 0.005, high: 0.15, log: true}
