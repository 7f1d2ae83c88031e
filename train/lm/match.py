"""From what the text model read to scores. Axes: V views, as in `MeanStates`."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from reelcache.train.lm.reader import EvidenceReader
from reelcache.train.videoqa.layers.basic import in_float32, normalise

_SHARPNESS = 10  # of a cosine, as a logit
_GAIN = 4  # so that the head, which starts at zero, learns faster than the pretrained weights


class Match(nn.Module):
    """Scores a text by its state in context, and by how like each view it is.

    The cosines put what a sentence encoder already knows to use from the first step.
    """

    def __init__(self, reader: EvidenceReader) -> None:
        super().__init__()
        self.head = nn.Parameter(torch.zeros(reader.width))
        self.weights = nn.Parameter(torch.tensor([1.0, 1.0] + [0.5] * len(reader.features)))

    def forward(self, in_context_BKW: Tensor, apart_BKW: Tensor, views_BKVW: Tensor) -> Tensor:
        with in_float32(apart_BKW):
            likeness_BK = (_unit(apart_BKW) * self._query(views_BKVW)).sum(-1)
            return _GAIN * normalise(in_context_BKW) @ self.head + likeness_BK

    def contrast(
        self, apart_BKW: Tensor, views_BKVW: Tensor, valid_BK: Tensor, answer_B: Tensor
    ) -> Tensor:
        """The cross-entropy of the cosines, over the candidates of all the batch's questions."""
        with in_float32(apart_BKW):
            likeness_BN = self._query(views_BKVW[:, 0]) @ _unit(apart_BKW).flatten(0, 1).T
        firsts_B = torch.arange(len(answer_B), device=answer_B.device) * valid_BK.shape[1]
        likeness_BN = likeness_BN.masked_fill(~valid_BK.flatten(), -torch.inf)
        return functional.cross_entropy(likeness_BN, firsts_B + answer_B)

    def _query(self, views_VW: Tensor) -> Tensor:
        return _SHARPNESS * (self.weights[:, None] * _unit(views_VW)).sum(-2)


def _unit(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors, dim=-1, eps=1e-4)
