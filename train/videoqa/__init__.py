"""Questions on one video, and its class: five backbones, and MCR and IGV around any of them.

Axes: B questions, K candidates, L tokens, C clips, F frames a clip, N objects, S sequences,
R real tokens end to end, D a stored width, W a model's width.
"""
