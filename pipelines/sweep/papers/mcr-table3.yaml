#   reelcache sweep mcr-table3 --store STORE --out runs/table3
title: MCR, Table 3. Each module alone, on Causal-VidQA
note: >-
  The second row is not in the paper. It trains B2A with MCR's loss and schedule, to tell the
  modules' gain from the recipe's.
dataset: causal-vidqa
seeds: 3
settings: {select_split: val, report_split: test, alternate: true}
groups: [descriptive, explanatory, predictive, counterfactual]
rows:
  - {name: B2A, model: b2a, paper: 49.11}
  - name: &same_recipe B2A, trained as MCR is
    model: b2a
    settings: {loss: cross_entropy, lr: 1.0e-4, decay_every: 5, patience: null}
    baseline: B2A
  - {name: B2A + MCRv, model: mcr+b2a, settings: {k2: 0}, baseline: *same_recipe, paper: 50.41}
  - {name: B2A + MCRt, model: mcr+b2a, settings: {k1: 0}, baseline: *same_recipe, paper: 49.57}
  - {name: B2A + MCR, model: mcr+b2a, baseline: *same_recipe, paper: 50.96}
