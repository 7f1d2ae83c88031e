#   reelcache sweep mcr-table4 --store STORE --out runs/table4
title: MCR, Table 4. Visual to textual epochs, on Causal-VidQA
note: >-
  The paper's table names no backbone or split. These rows use B2A, as its Table 3 does, and report
  val, since they choose a setting. The first row has MCR's loss and schedule, and the last trains
  both modules in every step; neither is in the paper.
dataset: causal-vidqa
seeds: 3
settings: {report_split: val}
groups: [descriptive, explanatory, predictive, counterfactual]
rows:
  - name: B2A
    model: b2a
    settings: {loss: cross_entropy, lr: 1.0e-4, decay_every: 5, patience: null}
  - {name: k1/k2 = 1, model: mcr+b2a, settings: {k1: 1, k2: 1}, baseline: B2A, paper: 46.65}
  - {name: k1/k2 = 3, model: mcr+b2a, settings: {k1: 3, k2: 1}, baseline: B2A, paper: 50.58}
  - {name: k1/k2 = 5, model: mcr+b2a, settings: {k1: 5, k2: 1}, baseline: B2A, paper: 49.58}
  - {name: k1/k2 = 1/3, model: mcr+b2a, settings: {k1: 1, k2: 3}, baseline: B2A, paper: 48.23}
  - {name: k1/k2 = 1/5, model: mcr+b2a, settings: {k1: 1, k2: 5}, baseline: B2A, paper: 46.37}
  - {name: Both in every step, model: mcr+b2a, baseline: B2A}
