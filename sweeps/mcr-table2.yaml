#   reelcache sweep sweeps/mcr-table2.yaml --store STORE --out runs/table2
title: MCR, Table 2. NExT-QA
note: >-
  The paper's figures have not been reproduced with reelcache. Weighted by question type, its
  figures for HME, HGA and IGV fit the test split, both B2A rows fit val, and MCR + HGA fits
  neither. Its IGV is that paper's own network, where this row is IGV around HGA.
dataset: nextqa
seeds: 3
settings: {select_split: val, report_split: test}
groups: [causal, temporal, descriptive]
rows:
  - {name: HME, model: hme, paper: 49.16}
  - {name: HCRN, model: hcrn, paper: 48.82}
  - {name: HGA, model: hga, paper: 50.01}
  - {name: B2A, model: b2a, paper: 49.60}
  - {name: IGV + HGA, model: igv+hga, baseline: HGA, paper: 51.34}
  - {name: MCR + B2A, model: mcr+b2a, baseline: B2A, paper: 50.42}
  - {name: MCR + HGA, model: mcr+hga, baseline: HGA, paper: 52.35}
