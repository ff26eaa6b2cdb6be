# MISA-GMC: the gate, the loss weights, the queues and the optimiser.
# Each range includes the paper's value for CMU-MOSI, CMU-MOSEI and CH-SIMS.
model: misa_gmc
metric: mae
trials: 60
space:
  gate.temperature:  {low: 0.5, high: 3.0, log: true}
  gate.weight:       {low: 0.02, high: 0.8, log: true}
  gate.strength_min: {low: 0.1, high: 0.5}
  gate.strength_max: {low: 0.5, high: 0.9}

  moco.weight_min:   {low: 0.0, high: 0.1}
  moco.weight_max:   {low: 0.05, high: 0.3}
  gmc.weight_min:    {low: 0.0, high: 0.04}
  gmc.weight_max:    {low: 0.02, high: 0.15}
  diff.weight:       {low: 0.03, high: 1.0, log: true}
  sim.weight:        {low: 0.1, high: 2.0, log: true}
  recon.weight:      {low: 0.2, high: 2.0, log: true}

  moco.queue_size:   [256, 1024, 4096]
  moco.momentum:     {low: 0.98, high: 0.999}
  moco.temperature:  {low: 0.04, high: 0.3, log: true}

  train.lr:          {low: 5.0e-5, high: 1.0e-3, log: true}  # higher rates did not converge with bert-base
  train.encoder_lr:  {low: 1.0e-5, high: 1.5e-4, log: true}  # much higher rates destabilise BERT fine-tuning
  head.dropout:      {low: 0.0, high: 0.5}
