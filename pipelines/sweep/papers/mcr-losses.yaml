title: MCR, without each single loss, on Causal-VidQA
note: >-
  The paper leaves this ablation to its supplement, which was not at hand. So the rows are ours, and
  the one figure of the paper's is that of its Table 3. Each row leaves out one term of Eq. 11
  (objects) or Eq. 12 (words), and is set beside the whole method.
dataset: causal-vidqa
seeds: 3
settings: {select_split: val, report_split: test, alternate: true}
groups: [descriptive, explanatory, predictive, counterfactual]
rows:
  - name: &same_recipe B2A, trained as MCR is
    model: b2a
    settings: {loss: cross_entropy, lr: 1.0e-4, decay_every: 5, patience: null}
  - {name: &whole B2A + MCR, model: mcr+b2a, baseline: *same_recipe, paper: 50.96}
  - name: Without the loss on causal objects
    model: mcr+b2a
    settings: {omit_losses: [causal_objects]}
    baseline: *whole
  - name: Without the loss on other objects
    model: mcr+b2a
    settings: {omit_losses: [other_objects]}
    baseline: *whole
  - name: Without the loss on mixed objects
    model: mcr+b2a
    settings: {omit_losses: [mixed_objects]}
    baseline: *whole
  - name: Without the loss on keywords
    model: mcr+b2a
    settings: {omit_losses: [keywords]}
    baseline: *whole
  - name: Without the loss on other words
    model: mcr+b2a
    settings: {omit_losses: [other_words]}
    baseline: *whole
  - name: Without the loss on hard negatives
    model: mcr+b2a
    settings: {omit_losses: [hard_negatives]}
    baseline: *whole
