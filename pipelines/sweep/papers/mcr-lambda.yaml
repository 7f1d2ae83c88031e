title: MCR, the weights of its two losses, on Causal-VidQA
note: >-
  The paper sets both weights to 1, and leaves this ablation to its supplement, which was not at
  hand. So the values are ours, and the one figure of the paper's is that of its Table 4 for the
  same schedule. Each weight varies while the other stays at 1. The rows report val, since they
  choose a setting.
dataset: causal-vidqa
seeds: 3
settings: {report_split: val}
groups: [descriptive, explanatory, predictive, counterfactual]
rows:
  - name: B2A
    model: b2a
    settings: {loss: cross_entropy, lr: 1.0e-4, decay_every: 5, patience: null}
  - {name: λ1 = λ2 = 1, model: mcr+b2a, settings: {k1: 3, k2: 1}, baseline: B2A, paper: 50.58}
  - {name: λ1 = 0.1, model: mcr+b2a, settings: {k1: 3, k2: 1, lambda1: 0.1}, baseline: B2A}
  - {name: λ1 = 0.5, model: mcr+b2a, settings: {k1: 3, k2: 1, lambda1: 0.5}, baseline: B2A}
  - {name: λ1 = 2, model: mcr+b2a, settings: {k1: 3, k2: 1, lambda1: 2}, baseline: B2A}
  - {name: λ2 = 0.1, model: mcr+b2a, settings: {k1: 3, k2: 1, lambda2: 0.1}, baseline: B2A}
  - {name: λ2 = 0.5, model: mcr+b2a, settings: {k1: 3, k2: 1, lambda2: 0.5}, baseline: B2A}
  - {name: λ2 = 2, model: mcr+b2a, settings: {k1: 3, k2: 1, lambda2: 2}, baseline: B2A}
