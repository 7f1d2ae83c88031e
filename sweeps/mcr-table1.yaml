# Zang et al., "Discovering the Real Association: Multimodal Causal Reasoning in Video Question
# Answering", CVPR 2023. It reads two datasets of one store, which differ in their text stage:
#   reelcache sweep sweeps/mcr-table1.yaml --store STORE --out runs/table1
title: MCR, Table 1. Causal-VidQA
note: >-
  The paper's figures have not been reproduced with reelcache. The paper gives MCR + B2A with BERT
  as 51.06 here, 50.96 in Table 3 and 50.58 in Table 4. The test split needs its released labels.
dataset: causal-vidqa
seeds: 3
settings: {select_split: val, report_split: test}
groups:
  - descriptive
  - explanatory
  - predictive_answer
  - predictive_reason
  - predictive
  - counterfactual_answer
  - counterfactual_reason
  - counterfactual
rows:
  - {name: HME (GloVe), model: hme, dataset: causal-vidqa-glove, paper: 32.41}
  - {name: HCRN (GloVe), model: hcrn, dataset: causal-vidqa-glove, paper: 40.33}
  - {name: HGA (GloVe), model: hga, dataset: causal-vidqa-glove, paper: 41.88}
  - {name: B2A (GloVe), model: b2a, dataset: causal-vidqa-glove, paper: 43.26}
  - name: IGV + B2A (GloVe)
    model: igv+b2a
    dataset: causal-vidqa-glove
    baseline: B2A (GloVe)
    paper: 38.67
  - name: MCR + B2A (GloVe)
    model: mcr+b2a
    dataset: causal-vidqa-glove
    baseline: B2A (GloVe)
    paper: 48.01
  - {name: HME (BERT), model: hme, paper: 46.16}
  - {name: HCRN (BERT), model: hcrn, paper: 48.05}
  - {name: HGA (BERT), model: hga, paper: 48.92}
  - {name: B2A (BERT), model: b2a, paper: 49.11}
  - {name: IGV + B2A (BERT), model: igv+b2a, baseline: B2A (BERT), paper: 48.57}
  - {name: MCR + HCRN (BERT), model: mcr+hcrn, baseline: HCRN (BERT), paper: 50.86}
  - {name: MCR + B2A (BERT), model: mcr+b2a, baseline: B2A (BERT), paper: 51.06}
