# Zang et al., "Discovering the Real Association: Multimodal Causal Reasoning in Video Question
# Answering", CVPR 2023. It reads two datasets of one store, which differ in their text stage:
#   reelcache sweep mcr-table1 --store STORE --out runs/table1
title: MCR, Table 1. Causal-VidQA
note: >-
  A method's gain is over its backbone under the same loss and schedule, a row that the paper lacks.
  The paper gives MCR + B2A with BERT as 51.06 here, 50.96 in Table 3 and 50.58 in Table 4. The
  test split needs its released labels.
dataset: causal-vidqa
seeds: 3
settings: {select_split: val, report_split: test, alternate: true}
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
  - name: B2A (GloVe), trained as IGV is
    model: b2a
    dataset: causal-vidqa-glove
    settings: &as_igv {loss: cross_entropy, lr: 1.0e-4, batch_size: 256}
  - name: IGV + B2A (GloVe)
    model: igv+b2a
    dataset: causal-vidqa-glove
    baseline: B2A (GloVe), trained as IGV is
    paper: 38.67
  - name: B2A (GloVe), trained as MCR is
    model: b2a
    dataset: causal-vidqa-glove
    settings: &as_mcr {loss: cross_entropy, lr: 1.0e-4, decay_every: 5, patience: null}
  - name: MCR + B2A (GloVe)
    model: mcr+b2a
    dataset: causal-vidqa-glove
    baseline: B2A (GloVe), trained as MCR is
    paper: 48.01
  - {name: HME (BERT), model: hme, paper: 46.16}
  - {name: HCRN (BERT), model: hcrn, paper: 48.05}
  - {name: HGA (BERT), model: hga, paper: 48.92}
  - {name: B2A (BERT), model: b2a, paper: 49.11}
  - {name: "B2A (BERT), trained as IGV is", model: b2a, settings: *as_igv}
  - name: IGV + B2A (BERT)
    model: igv+b2a
    baseline: B2A (BERT), trained as IGV is
    paper: 48.57
  - {name: "HCRN (BERT), trained as MCR is", model: hcrn, settings: *as_mcr}
  - name: MCR + HCRN (BERT)
    model: mcr+hcrn
    baseline: HCRN (BERT), trained as MCR is
    paper: 50.86
  - {name: "B2A (BERT), trained as MCR is", model: b2a, settings: *as_mcr}
  - name: MCR + B2A (BERT)
    model: mcr+b2a
    baseline: B2A (BERT), trained as MCR is
    paper: 51.06
