title: CF-PACR, Table 2, PACS-Material
note: >
  The paper does not say how it made this task, so its figures are no target for ours. The
  question names the answer and is withheld from every model.
dataset: pacs
seeds: 5
settings: {task: material, select_split: val, report_split: test}
rows:
  - name: Visual model
    model: clip
    paper: 63.3 ± 0.9
  - name: Audiovisual model
    model: audioclip
    paper: 66.2 ± 1.0
  - name: SUM w/o CF
    model: cfpacr+clip+audioclip
    settings: {fusion: sum, tau: 0}
    baseline: Audiovisual model
    paper: 66.6 ± 1.1
  - name: HM w/o CF
    model: cfpacr+clip+audioclip
    settings: {fusion: hm, tau: 0}
    baseline: Audiovisual model
    paper: 66.8 ± 0.9
  - name: LogSUM w/o CF
    model: cfpacr+clip+audioclip
    settings: {fusion: logsum, tau: 0}
    baseline: Audiovisual model
    paper: 67.1 ± 1.0
  - name: SUM
    model: cfpacr+clip+audioclip
    settings: {fusion: sum}
    baseline: Audiovisual model
    paper: 67.5 ± 0.9
  - name: HM
    model: cfpacr+clip+audioclip
    settings: {fusion: hm}
    baseline: Audiovisual model
    paper: 68.7 ± 1.1
  - name: LogSUM
    model: cfpacr+clip+audioclip
    settings: {fusion: logsum}
    baseline: Audiovisual model
    paper: 69.4 ± 0.9
