title: CF-PACR, Table 1, PACS-Material
note: >
  The paper does not say how it made this task, so its figures are no target for ours. The
  question names the answer and is withheld from every model.
dataset: pacs
seeds: 5
settings: {task: material, select_split: val, report_split: test}
rows:
  - name: I+V+A
    model: late-fusion
    settings: {inputs: [image, video, audio]}
    paper: 58.5 ± 1.1
  - name: Q+I
    model: late-fusion
    settings: {inputs: [question, image]}
    paper: 57.4 ± 1.2
  - name: Q+V
    model: late-fusion
    settings: {inputs: [question, video]}
    paper: 58.0 ± 1.0
  - name: Q+A
    model: late-fusion
    settings: {inputs: [question, audio]}
    paper: 56.7 ± 1.1
  - name: Late fusion, PACS's head
    model: late-fusion
    settings: {head: paper, lr: 5.0e-4, weight_decay: 5.0e-5, batch_size: 32, epochs: 40,
               lr_decay: 0.1, decay_after: [20, 30]}
    paper: 60.4 ± 1.2
  - name: Late fusion
    model: late-fusion
    paper: 60.4 ± 1.2
  - name: Late fusion ‡
    model: late-fusion
    settings: {rebalance: 0.5}
    baseline: Late fusion
    paper: 65.9 ± 1.3
  - name: Late fusion + CF-PACR
    model: cfpacr+late-fusion
    settings: {form: paper}
    baseline: Late fusion
    paper: 63.8 ± 1.3
  - name: CLIP
    model: clip
    paper: 63.3 ± 0.9
  - name: AudioCLIP
    model: audioclip
    paper: 66.2 ± 1.0
  - name: AudioCLIP + CF-PACR
    model: cfpacr+clip+audioclip
    settings: {form: paper}
    baseline: AudioCLIP
    paper: 69.4 ± 0.9
  - name: Token transformer, no audio
    model: token-transformer
    settings: {inputs: [question, image, video]}
    stands_in_for: MERLOT and UNITER
    paper: MERLOT 68.4 ± 1.2, UNITER 67.2 ± 1.5
  - name: Token transformer
    model: token-transformer
    stands_in_for: MERLOT Reserve
    paper: MERLOT Reserve 72.2 ± 1.2, large 74.2 ± 0.9
  - name: Token transformer + CF-PACR
    model: cfpacr+token-transformer
    settings: {form: paper, lr: 3.0e-4}
    baseline: Token transformer
    stands_in_for: MERLOT Reserve + CF-PACR
    paper: MERLOT Reserve 74.7 ± 0.9, large 76.5 ± 1.0
