"""The text model reads a sequence of evidence, question and candidates, and scores them.

A context is a question with its evidence. Where the model allows, all candidates follow one copy
of it, each at the same positions and unseen by the others.
"""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from reelcache.features.annotations import Text
from reelcache.train.interface import Batch, Shapes, Standardise
from reelcache.train.lm import pretrained
from reelcache.train.lm.inputs import tokens_for
from reelcache.train.lm.pretrained import LanguageSettings
from reelcache.train.videoqa.backbone import Words
from reelcache.train.videoqa.layers.basic import in_float32, normalise

# The models that take any attention mask and any positions, and whether they are causal.
SHARING = {
    **dict.fromkeys(("bert", "distilbert", "electra", "roberta", "xlm-roberta"), False),
    **dict.fromkeys(("gpt2", "llama", "qwen2", "qwen3"), True),
}
_PROMPT = Text("", "What is this?")  # where the task has no question
_PADDING, _FEATURE, _CAPTION, _QUESTION, _FIRST_CANDIDATE = range(5)  # a token's part


class Evidence(NamedTuple):
    tokens: Tensor  # (B, E, width of a word's vector)
    parts: Tensor  # (B, E)
    means: Tensor  # (B, S, W): each feature stage as one vector, or zeros


class MeanStates(NamedTuple):
    views: Tensor  # (B, 1 or K, 2 + S, W): the question's mean state, the captions', the features
    candidates: Tensor  # (B, K, W), the mean states


class EvidenceReader(nn.Module):
    """`shapes` holds the evidence: feature inputs by their width, and "captions/" inputs."""

    prompt: Tensor

    def __init__(self, settings: LanguageSettings, shapes: Shapes) -> None:
        super().__init__()
        self.settings, self.model = settings, pretrained.load(settings)
        tokens, config = tokens_for(settings), self.model.config
        self._before, self._candidate_type = len(tokens.before), tokens.candidate_type
        self.register_buffer("prompt", torch.tensor(tokens.ids(_PROMPT)), persistent=False)
        self._shares = settings.share_context and config.model_type in SHARING
        self._causal = SHARING.get(config.model_type)
        self._first_position = config.pad_token_id + 1 if "roberta" in config.model_type else 0

        table = self.model.get_input_embeddings()
        self.word_width, self.width = table.embedding_dim, config.hidden_size
        self._word_size = float(table(torch.arange(table.num_embeddings)[::16]).detach().std())
        self._captions = sorted(name for name in shapes if name.startswith("captions/"))
        self.features = sorted(
            name for name in shapes if name not in self._captions and shapes[name]
        )
        self.standardise = nn.ModuleList(Standardise([name], shapes) for name in self.features)
        self.project = nn.ModuleList(_projection(shapes[n][-1], self.width) for n in self.features)
        same = self.width == self.word_width or not self.features
        self.as_word = nn.Identity() if same else _projection(self.width, self.word_width)
        self.views = 2 + len(self.features)

    def words(self, batch: Batch, rows: int) -> Words:
        """From "words" (B, K, L), or the prompt for each of `rows` questions."""
        table = self.model.get_input_embeddings()
        if "words" not in batch:
            lengths_B1 = self.prompt.new_full((rows, 1), len(self.prompt))
            return Words(table(self.prompt).expand(rows, 1, -1, -1), lengths_B1)
        lengths_BK = batch["words.lengths"].clamp(min=1)
        shared_B = batch["spans"][:, 0, 1, 0].minimum(lengths_BK[:, 0])
        return Words(table(batch["words"]), lengths_BK, shared=shared_B)

    def evidence(self, batch: Batch, rows: int) -> Evidence:
        """Inputs that `batch` lacks give no tokens."""
        empty = self.prompt.new_zeros(rows, 0)
        tokens, parts = [torch.zeros(rows, 0, self.word_width, device=empty.device)], [empty]
        means_BSW = tokens[0].new_zeros(rows, len(self.features), self.width)
        for number, name in enumerate(self.features):
            if name in batch:
                values_BED = self.standardise[number](batch).flatten(1, -2)
                if values_BED.shape[1] > (most := self.settings.feature_tokens):
                    values_BED = functional.adaptive_avg_pool1d(values_BED.mT, most).mT
                real_BE = _real(values_BED, batch.get(f"{name}.lengths"))
                projected_BEW = self.project[number](values_BED).float()
                means_BSW[:, number] = _means(projected_BEW, real_BE[:, None])[:, 0]
                tokens.append(self.as_word(projected_BEW) * self._word_size)
                parts.append(real_BE * _FEATURE)
        for name in filter(batch.__contains__, self._captions):
            tokens.append(self.model.get_input_embeddings()(batch[name].long()))
            parts.append(_real(batch[name], batch[f"{name}.lengths"]) * _CAPTION)
        return Evidence(torch.cat(tokens, 1), torch.cat(parts, 1), means_BSW)

    def forward(self, evidence: Evidence, words: Words) -> MeanStates:
        asked_BL, own_BKL = _divide(words)
        return self._read(evidence, words.vectors, asked_BL, own_BKL, self._candidate_type)

    def apart(self, words: Words) -> Tensor:
        """(B, K, W): each candidate's mean state, when it is read as a sentence of its own."""
        asked_BL, own_BKL = _divide(words)
        own_BKL[..., : self._before] = True
        nothing = self.evidence({}, len(asked_BL))
        return self._read(nothing, words.vectors, torch.zeros_like(asked_BL), own_BKL, 0).candidates

    def _read(
        self, evidence: Evidence, vectors_BKLW: Tensor, asked_BL: Tensor, own_BKL: Tensor, type: int
    ) -> MeanStates:
        """One sequence a row, with its padding at the end. `type` is the candidates' type id."""
        rows, count, _ = own_BKL.shape
        if not self._shares:
            evidence = Evidence(*(part.repeat_interleave(count, 0) for part in evidence))
            asked_BL = asked_BL.repeat_interleave(count, 0)
            vectors_BKLW, own_BKL = (t.flatten(0, 1)[:, None] for t in (vectors_BKLW, own_BKL))
        parts = _FIRST_CANDIDATE + own_BKL.shape[1]
        numbers_P1 = torch.arange(parts, device=own_BKL.device)[:, None]

        def in_order(question: Tensor, seen: Tensor, candidates: Tensor) -> Tensor:
            opening, rest = question[:, : self._before], question[:, self._before :]
            return torch.cat([opening, seen, rest, candidates.flatten(1, 2)], 1)

        tokens_BTW = in_order(vectors_BKLW[:, 0], evidence.tokens, vectors_BKLW)
        own_parts_BKL = own_BKL * numbers_P1[_FIRST_CANDIDATE:]
        parts_BT = in_order(asked_BL * _QUESTION, evidence.parts, own_parts_BKL)
        longest = max(1, int((parts_BT != _PADDING).sum(1).max()))
        order_BT = (parts_BT == _PADDING).byte().argsort(dim=1, stable=True)[:, :longest]
        parts_BT = parts_BT.gather(1, order_BT)
        states_BTW = self._states(tokens_BTW.take_along_dim(order_BT[..., None], 1), parts_BT, type)
        means_BPW = _means(states_BTW, parts_BT[:, None] == numbers_P1)
        views_BVW = torch.cat([means_BPW[:, [_QUESTION, _CAPTION]], evidence.means], 1)
        candidates_BKW = means_BPW[:, _FIRST_CANDIDATE:].reshape(rows, count, -1)
        return MeanStates(views_BVW.view(rows, -1, self.views, self.width), candidates_BKW)

    def _states(self, tokens_BTW: Tensor, parts_BT: Tensor, type: int) -> Tensor:
        real_BT, own_BT = parts_BT != _PADDING, parts_BT >= _FIRST_CANDIDATE
        options = {"attention_mask": real_BT.long()}
        if self._shares:
            sees_BTT = (parts_BT[..., None] == parts_BT[:, None]) | (real_BT & ~own_BT)[:, None]
            earlier_BTT = sees_BTT.tril()
            positions_BT = (earlier_BTT.sum(-1) - 1) * real_BT + self._first_position
            hidden_BTT = ~(earlier_BTT if self._causal else sees_BTT)
            mask_B1TT = (hidden_BTT * torch.finfo(torch.bfloat16).min)[:, None]
            options = {"attention_mask": mask_B1TT, "position_ids": positions_BT}
        if type:
            options["token_type_ids"] = own_BT * type
        # A CPU's fused attention is several times slower in bfloat16 than the plain one.
        with sdpa_kernel(SDPBackend.MATH) if torch.is_autocast_enabled("cpu") else nullcontext():
            states_BTW: Tensor = self.model(inputs_embeds=tokens_BTW, **options).last_hidden_state
        return states_BTW


def _divide(words: Words) -> tuple[Tensor, Tensor]:
    """Which tokens are the question's (B, L), and which each candidate's own (B, K, L)."""
    real_BKL = words.mask
    asked_BL = real_BKL[:, 0] if words.shared is None else _real(real_BKL[:, 0], words.shared)
    return asked_BL, real_BKL & ~asked_BL[:, None]


def _projection(width_in: int, width: int) -> nn.Linear:
    """Features of the model's own width may lie in its space, and so start unchanged."""
    layer = nn.Linear(width_in, width, bias=False)
    if width_in == width:
        nn.init.eye_(layer.weight)
    else:
        nn.init.normal_(layer.weight, std=width_in**-0.5)
    return layer


def _real(rows_BE: Tensor, lengths_B: Tensor | None) -> Tensor:
    places_BE = torch.arange(rows_BE.shape[1], device=rows_BE.device).expand(len(rows_BE), -1)
    return places_BE < (rows_BE.shape[1] if lengths_B is None else lengths_B[:, None])


def _means(rows_BTW: Tensor, members_BPT: Tensor) -> Tensor:
    """(B, P, W) in float32, with zeros for a part that has no member."""
    with in_float32(rows_BTW):
        return members_BPT / members_BPT.sum(-1, keepdim=True).clamp(min=1) @ rows_BTW.float()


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
