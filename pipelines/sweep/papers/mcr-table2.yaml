#   reelcache sweep mcr-table2 --store STORE --out runs/table2
title: MCR, Table 2. NExT-QA
note: >-
  A method's gain is over its backbone under the same loss and schedule, a row that the paper lacks.
  Weighted by question type, the paper's figures for HME, HGA and IGV fit the test split, both B2A
  rows fit val, and MCR + HGA fits neither. Its IGV is that paper's own network, where this row is
  IGV around HGA.
dataset: nextqa
seeds: 3
settings: {select_split: val, report_split: test, alternate: true}
groups: [causal, temporal, descriptive]
rows:
  - {name: HME, model: hme, paper: 49.16}
  - {name: HCRN, model: hcrn, paper: 48.82}
  - {name: HGA, model: hga, paper: 50.01}
  - {name: B2A, model: b2a, paper: 49.60}
  - name: HGA, trained as IGV is
    model: hga
    settings: {loss: cross_entropy, lr: 1.0e-4, epochs: 30, batch_size: 256}
  - {name: IGV + HGA, model: igv+hga, baseline: "HGA, trained as IGV is", paper: 51.34}
  - name: B2A, trained as MCR is
    model: b2a
    settings: &as_mcr {loss: cross_entropy, lr: 1.0e-4, epochs: 30, decay_every: 5, patience: null}
  - {name: MCR + B2A, model: mcr+b2a, baseline: "B2A, trained as MCR is", paper: 50.42}
  - {name: "HGA, trained as MCR is", model: hga, settings: *as_mcr}
  - {name: MCR + HGA, model: mcr+hga, baseline: "HGA, trained as MCR is", paper: 52.35}
