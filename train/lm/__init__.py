"""`lm`: a pretrained text model that reads a video's cached features and captions, for every task.

Axes: B questions, K candidates, L tokens of a text, E tokens of evidence, S feature stages,
T tokens of a whole sequence, D a stored width, W the text model's width.
"""
