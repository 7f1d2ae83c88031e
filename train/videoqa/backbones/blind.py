"""The text-only baseline: what a dataset gives away without its videos."""

from torch import Tensor, nn

from reelcache.train.videoqa.backbone import Backbone, ClipFeatures, Encoding, Sizes, Words
from reelcache.train.videoqa.layers.recurrent import RecurrentText
from reelcache.train.videoqa.settings import VideoQASettings


class Blind(Backbone[None, Encoding]):
    reads_video = None
    capturable = True

    def __init__(self, sizes: Sizes, settings: VideoQASettings) -> None:
        super().__init__(sizes, settings)
        self.text = RecurrentText("gru", sizes.word, settings.width, dropout_in=0.2)
        self.out = nn.Linear(settings.width, 1, bias=False)

    def encode_video(self, clips: ClipFeatures) -> None:
        return None

    def encode_text(self, words: Words) -> Encoding:
        encoding: Encoding = self.text(words)
        return encoding

    def fuse(self, video: None, text: Encoding) -> Tensor:
        return text.final

    def score(self, video: None, candidates: Encoding, question: Encoding, valid: Tensor) -> Tensor:
        scores_BK1: Tensor = self.out(candidates.final)
        return scores_BK1[..., 0]
