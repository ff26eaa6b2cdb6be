# Plain MISA, the baseline of the MISA-GMC paper: its loss weights and the optimiser.
# Each range includes MMSA's value for CMU-MOSI, CMU-MOSEI and CH-SIMS.
model: misa
metric: mae
trials: 40
space:
  diff.weight:       {low: 0.03, high: 1.0, log: true}
  sim.weight:        {low: 0.1, high: 2.0, log: true}
  recon.weight:      {low: 0.2, high: 2.0, log: true}

  train.lr:          {low: 5.0e-5, high: 2.0e-3, log: true}
  train.encoder_lr:  {low: 1.0e-5, high: 1.5e-4, log: true}  # much higher rates destabilise BERT fine-tuning
  train.loss:        [mse, l1]
  head.dropout:      {low: 0.0, high: 0.5}
