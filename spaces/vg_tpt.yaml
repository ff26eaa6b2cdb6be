# VG-TPT: the router, the prompts, the learning rate, and an optional queue regulariser.
# Each range includes the paper's value.
model: vg_tpt
metric: mae
trials: 40
space:
  router.temperature:  {low: 0.05, high: 2.0, log: true}
  prompt.bases:        [4, 8, 16, 32]
  prompt.length:       [2, 5, 10, 20]
  prompt.layers:       [all, lower_half, upper_half]
  balance.weight:      {low: 0.001, high: 0.1, log: true}
  train.lr:            {low: 1.0e-4, high: 5.0e-3, log: true}  # the paper's 1e-4 converges slowly on MOSI

  regulariser.enabled: [false, true]
  # These are sampled only when regulariser.enabled is true.
  moco.queue_size:     [256, 1024, 4096]
  moco.momentum:       {low: 0.98, high: 0.999}
  moco.temperature:    {low: 0.04, high: 0.3, log: true}
  moco.weight_min:     {low: 0.0, high: 0.06}
  moco.weight_max:     {low: 0.01, high: 0.2}
  gmc.weight_min:      {low: 0.0, high: 0.02}
  gmc.weight_max:      {low: 0.005, high: 0.1}
