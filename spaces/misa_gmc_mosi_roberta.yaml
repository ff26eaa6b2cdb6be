# MISA-GMC with roberta-base and averaged weights, for CMU-MOSI's transcripts: one configuration over five seeds.
# These are the settings of misa_gmc_mosi_bert, with fewer epochs and a lower train.encoder_lr.
model: misa_gmc
metric: mae
preset: mosi
fixed:
  text.encoder: FacebookAI/roberta-base
  train.ema: true
  train.max_epochs: 5
  train.warmup: 0.1
  train.decay: linear
  train.loss: l1
  train.lr: 2.204e-4
  train.encoder_lr: 2.5e-5
  text.dropout: 0.117
  head.dropout: 0.0274
  recon.weight: 0.178
  diff.weight: 0.2793
  gate.weight: 0.119
  moco.weight_min: 0.001188
  moco.weight_max: 0.01682
