title: CF-PACR, Table 1, PACS-QA
note: >
  QA test labels are not public, so these figures are for val and not strictly comparable with
  the paper's.
dataset: pacs
seeds: 5
settings: {task: qa}
rows:
  - name: I+V+A
    model: late-fusion
    settings: {inputs: [image, video, audio]}
    paper: 51.9 ± 1.1
  - name: Q+I
    model: late-fusion
    settings: {inputs: [question, image]}
    paper: 51.2 ± 0.8
  - name: Q+V
    model: late-fusion
    settings: {inputs: [question, video]}
    paper: 51.5 ± 0.9
  - name: Q+A
    model: late-fusion
    settings: {inputs: [question, audio]}
    paper: 50.9 ± 0.6
  - name: Late fusion, PACS's head
    model: late-fusion
    settings: {head: paper, lr: 5.0e-4, weight_decay: 5.0e-5, batch_size: 32, epochs: 40,
               lr_decay: 0.1, decay_after: [20, 30]}
    paper: 55.0 ± 1.1
  - name: Late fusion
    model: late-fusion
    paper: 55.0 ± 1.1
  - name: Late fusion ‡
    model: late-fusion
    settings: {rebalance: 0.5}
    baseline: Late fusion
    paper: 59.3 ± 0.9
  - name: Late fusion + CF-PACR
    model: cfpacr+late-fusion
    settings: {form: paper}
    baseline: Late fusion
    paper: 57.8 ± 0.9
  - name: CLIP
    model: clip
    paper: 56.3 ± 0.7
  - name: AudioCLIP
    model: audioclip
    paper: 60.0 ± 0.9
  - name: AudioCLIP + CF-PACR
    model: cfpacr+clip+audioclip
    settings: {form: paper}
    baseline: AudioCLIP
    paper: 63.6 ± 0.8
  - name: Token transformer, no audio
    model: token-transformer
    settings: {inputs: [question, image, video]}
    stands_in_for: MERLOT and UNITER
    paper: MERLOT 61.4 ± 1.6, UNITER 60.6 ± 2.2
  - name: Token transformer
    model: token-transformer
    stands_in_for: MERLOT Reserve
    paper: MERLOT Reserve 66.5 ± 1.4, large 70.1 ± 0.7
  - name: Token transformer + CF-PACR
    model: cfpacr+token-transformer
    settings: {form: paper, lr: 3.0e-4}
    baseline: Token transformer
    stands_in_for: MERLOT Reserve + CF-PACR
    paper: MERLOT Reserve 68.7 ± 0.8, large 72.8 ± 1.1
