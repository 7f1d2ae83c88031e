title: CF-PACR, the search over α, β and γ
note: >
  The paper searches [0, 1] in steps of 0.1 and does not say what it chose. This grid is coarser.
  The row marked chosen did best on the selection rows; do not pick one by its reported accuracy.
dataset: pacs
seeds: 3
rows:
  - name: Late fusion
    model: late-fusion
  - name: CF-PACR
    model: cfpacr+late-fusion
    baseline: Late fusion
    grid:
      alpha: [0.1, 0.5, 1]
      beta: [0, 0.5, 1]
      gamma: [0, 0.5, 1]
