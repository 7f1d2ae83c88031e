title: CF-PACR, Table 2, PACS-QA
note: >
  QA test labels are not public, so these figures are for val and not strictly comparable with
  the paper's.
dataset: pacs
seeds: 5
settings: {task: qa}
rows:
  - name: Visual model
    model: clip
    paper: 56.3 ± 0.7
  - name: Audiovisual model
    model: audioclip
    paper: 60.0 ± 0.9
  - name: SUM w/o CF
    model: cfpacr+clip+audioclip
    settings: {fusion: sum, tau: 0}
    baseline: Audiovisual model
    paper: 60.7 ± 0.8
  - name: HM w/o CF
    model: cfpacr+clip+audioclip
    settings: {fusion: hm, tau: 0}
    baseline: Audiovisual model
    paper: 60.9 ± 0.7
  - name: LogSUM w/o CF
    model: cfpacr+clip+audioclip
    settings: {fusion: logsum, tau: 0}
    baseline: Audiovisual model
    paper: 61.4 ± 1.1
  - name: SUM
    model: cfpacr+clip+audioclip
    settings: {fusion: sum}
    baseline: Audiovisual model
    paper: 61.9 ± 0.8
  - name: HM
    model: cfpacr+clip+audioclip
    settings: {fusion: hm}
    baseline: Audiovisual model
    paper: 62.8 ± 0.9
  - name: LogSUM
    model: cfpacr+clip+audioclip
    settings: {fusion: logsum}
    baseline: Audiovisual model
    paper: 63.6 ± 0.8
