"""Whisper on stretches of speech that are packed into its windows, with a time for each word.

The times come from where the decoder attends, since Whisper's own timestamps ignore pauses.
"""

import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.ndimage import uniform_filter1d
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, AutoFeatureExtractor, AutoTokenizer

from reelcache.extract.engine.device import kernel_choices
from reelcache.extract.engine.runtime import Runtime
from reelcache.extract.extractors.captions.writer import load_generator
from reelcache.features.common.rows import Array
from reelcache.features.weights.library import Weights
from reelcache.features.weights.transformers_files import load_companion

# The Whisper paper's signs of a text that repeats itself, and of one that was made up.
_MOST_COMPRESSION, _MADE_UP = 2.4, (0.6, -1.0)  # the chance of no speech, a token's log probability
_MADE_UP_OF_A_BURST = (0.2, -0.6)  # the detector also takes sneezes and cries for speech
_MOST_TOKENS_A_SECOND = 30
_FRAME = 320  # samples for each of the encoder's states
_SECOND = 50 * _FRAME
_SHORTEST_TO_HALVE, _LONGEST_BURST = 4 * _SECOND, 2 * _SECOND
_WITHOUT_SPACES = ("<|zh|>", "<|yue|>", "<|ja|>", "<|th|>", "<|lo|>", "<|my|>", "<|km|>")


class Word(NamedTuple):
    first: int  # the samples at which its first and its last token are heard
    last: int
    text: str  # with the space before it and the punctuation after it


class _Window(NamedTuple):
    owner: int
    stretches_S2: Array


class Decoded(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    is_finished: bool
    no_speech: float  # the chance, by the model
    log_probability: float  # the tokens' mean
    attention_LF: Array  # of each token, to each frame of the sound


class Whisper:
    def __init__(self, weights: Weights, runtime: Runtime, language: str | None) -> None:
        self._features = load_companion(AutoFeatureExtractor, weights)
        self._tokenizer = load_companion(AutoTokenizer, weights, clean_up_tokenization_spaces=False)
        self._model = load_generator(weights, MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, runtime)
        self._runtime, self.window = runtime, int(self._features.n_samples)
        self._batch_size, self._encoded_at_once = (
            runtime.batch_size(6, 32),
            runtime.batch_size(1, 8),
        )

        config, told = self._model.config, weights.json("generation_config.json")
        token = self._tokenizer.convert_tokens_to_ids
        self._start, self._end = token("<|startoftranscript|>"), token("<|endoftext|>")
        languages = told.get("lang_to_id", {}) if told.get("is_multilingual", True) else {}
        self._languages = [id for name, id in languages.items() if language in (None, name[2:-2])]
        self._task = [token("<|transcribe|>")] * bool(languages) + [token("<|notimestamps|>")]
        self._no_speech = self._task[-1] - 1  # its name differs between releases
        banned_V = torch.arange(config.vocab_size) > self._end
        banned_V[told.get("suppress_tokens") or []] = True
        self._banned_V = banned_V.to(runtime.device)
        later_layers = range(config.decoder_layers // 2, config.decoder_layers)
        heads = [(n, head) for n in later_layers for head in range(config.decoder_attention_heads)]
        named = [pair for pair in told.get("alignment_heads", ()) if pair[0] < later_layers.stop]
        self._heads = named or heads

    def transcribe(self, sounds: Sequence[Array], speech: Sequence[Array]) -> list[list[Word]]:
        """The words of each sound, within its (S, 2) stretches of `speech`.

        What Whisper loses its way in is heard again in halves, and what it skips, by itself.
        """
        words: list[list[Word]] = [[] for _ in sounds]
        waiting = deque(
            _Window(owner, packed_S2)
            for owner, stretches_S2 in enumerate(speech)
            for packed_S2 in _packed(stretches_S2, self.window)
        )
        while waiting:
            count = min(self._runtime.reduced(self._batch_size), len(waiting))
            batch = [waiting.popleft() for _ in range(count)]
            waves = [np.concatenate([sounds[n][a:b] for a, b in own]) for n, own in batch]
            for (owner, stretches_S2), decoded in zip(batch, self.decode(waves), strict=True):
                found, again = self._accepted(decoded, stretches_S2)
                words[owner] += found
                waiting += (_Window(owner, part_S2) for part_S2 in again)
        return [sorted(own, key=lambda word: word.first) for own in words]

    def _accepted(self, decoded: Decoded, stretches_S2: Array) -> tuple[list[Word], list[Array]]:
        """A window's words, and the smaller windows that must be heard again."""
        text, lengths_S = (
            self._tokenizer.decode(decoded.tokens).encode(),
            np.diff(stretches_S2)[:, 0],
        )
        repeats = len(text) > _MOST_COMPRESSION * len(zlib.compress(text))
        chance, least = _MADE_UP_OF_A_BURST if lengths_S.max() < _LONGEST_BURST else _MADE_UP
        is_made_up = decoded.no_speech > chance and decoded.log_probability < least
        is_lost = is_made_up or not (decoded.is_finished and text)
        if (repeats or is_lost) and len(stretches_S2) > 1:
            return [], np.array_split(stretches_S2, 2)
        if (repeats or not decoded.is_finished) and lengths_S[0] >= _SHORTEST_TO_HALVE:
            (first, stop), middle = stretches_S2[0], stretches_S2.sum() // 2
            return [], [np.array([[first, middle]]), np.array([[middle, stop]])]
        if is_lost:
            return [], []
        packed_L, ends_S = _aligned(decoded.attention_LF) * _FRAME, lengths_S.cumsum()
        owners_L = np.searchsorted(ends_S, packed_L, "right")
        samples_L = packed_L + (stretches_S2[:, 1] - ends_S)[owners_L]
        skipped_S = (lengths_S >= _SECOND) & ~np.isin(range(len(ends_S)), owners_L)
        again = [stretches_S2[skipped_S]] if skipped_S.any() else []
        return self._words(decoded, samples_L.tolist()), again

    def _words(self, decoded: Decoded, samples: list[int]) -> list[Word]:
        has_spaces = self._tokenizer.convert_ids_to_tokens(decoded.prompt[1]) not in _WITHOUT_SPACES
        words: list[Word] = []
        first = 0
        for last in range(len(samples)):
            text = self._tokenizer.decode(decoded.tokens[first : last + 1])
            if text.endswith("\ufffd") and last - first < 8:  # a token may end within a character
                continue
            is_spoken = any(map(str.isalnum, text))
            if not words or text.startswith(" ") or (is_spoken and not has_spaces):
                words.append(Word(samples[first], samples[last], text))
            else:
                began, ended, before = words[-1]
                words[-1] = Word(began, samples[last] if is_spoken else ended, before + text)
            first = last + 1
        return words

    @torch.inference_mode()
    def decode(self, waves: Sequence[Array]) -> list[Decoded]:
        """Greedily. Unlike in the library's `generate`, a finished text leaves the batch."""
        with kernel_choices(self._runtime.device):
            batch = _Batch(self._model, self._encode(waves), self._heads)
            prompts_BP, silence_B = self._begin(batch, len(waves))
            seconds_B = np.array([len(wave) for wave in waves]) / _SECOND
            room = self._model.config.max_target_positions - prompts_BP.shape[1]
            limits_B = np.minimum((seconds_B + 1) * _MOST_TOKENS_A_SECOND, room)
            for ids_B in prompts_BP.T[1:-1]:
                batch.step(ids_B)
            ids_B, prompts, silence = prompts_BP[:, -1], prompts_BP.tolist(), silence_B.tolist()
            tokens: list[list[int]] = [[] for _ in waves]
            sums_B, active_A, done = np.zeros(len(waves)), list(range(len(waves))), {}
            while active_A:
                logits_AV = batch.logits(batch.step(ids_B)).masked_fill(self._banned_V, -torch.inf)
                best_A, ids_B = logits_AV.log_softmax(1).max(1)
                sums_B[active_A] += best_A.cpu().numpy()
                for place, (row, id) in enumerate(zip(active_A, ids_B.tolist(), strict=True)):
                    own = tokens[row]
                    if id != self._end and len(own) + 1 < limits_B[row]:
                        own.append(id)
                        continue
                    signs = id == self._end, silence[row], sums_B[row] / (len(own) + 1)
                    attention_LF = batch.attention(place, len(own), -(-len(waves[row]) // _FRAME))
                    done[row] = Decoded(prompts[row], own, *signs, attention_LF)
                left = [place for place, row in enumerate(active_A) if row not in done]
                if len(left) < len(active_A):
                    batch.keep(left)
                    active_A, ids_B = [active_A[place] for place in left], ids_B[left]
        if not np.isfinite(sums_B).all():
            raise ValueError("its scores are not finite; check the weights")
        return [done[row] for row in range(len(waves))]

    def _encode(self, waves: Sequence[Array]) -> Tensor:
        model, states, step = self._model, [], self._runtime.reduced(self._encoded_at_once)
        for start in range(0, len(waves), step):
            rate, some = self._features.sampling_rate, list(waves[start : start + step])
            mels_BMT = self._features(some, sampling_rate=rate, return_tensors="pt").input_features
            states.append(model.model.encoder(mels_BMT.to(model.device, model.dtype))[0])
        return torch.cat(states)

    def _begin(self, batch: "_Batch", count: int) -> tuple[Tensor, Tensor]:
        """Each window's prompt, with its likeliest language, and the chance that nobody speaks."""
        device = self._runtime.device
        starts_B = torch.full((count,), self._start, device=device)
        logits_BV, columns = batch.logits(batch.step(starts_B)), [starts_B]
        if self._languages:
            languages_K = torch.tensor(self._languages, device=device)
            columns.append(languages_K[logits_BV[:, languages_K].argmax(1)])
        columns += [torch.full_like(starts_B, id) for id in self._task]
        return torch.stack(columns, 1), logits_BV.softmax(1)[:, self._no_speech]


class _Batch:
    """The decoder, one token at a time, with the keys and values of the texts that are open."""

    def __init__(self, model: Any, states_BFW: Tensor, heads: Sequence[Sequence[int]]) -> None:
        self._decoder, self._output, self._heads = model.model.decoder, model.proj_out, heads
        self._head_count = model.config.decoder_attention_heads
        # For each layer, keys and then values: (B, H, frames or tokens, D).
        self._heard = [self._pair(layer.encoder_attn, states_BFW) for layer in self._decoder.layers]
        self._written = [[part[:, :, :0].clone() for part in pair] for pair in self._heard]
        self._queries_BALD = self._heard[0][0].new_zeros(
            len(states_BFW), len(heads), 0, states_BFW.shape[2] // self._head_count
        )

    def step(self, ids_B: Tensor) -> Tensor:
        decoder, position, queries = self._decoder, self._queries_BALD.shape[2], []
        states_B1W = decoder.embed_tokens(ids_B[:, None]) + decoder.embed_positions.weight[position]
        for layer, written, heard in zip(decoder.layers, self._written, self._heard, strict=True):
            normal_B1W = layer.self_attn_layer_norm(states_B1W)
            new = self._pair(layer.self_attn, normal_B1W)
            written[:] = [torch.cat(parts, 2) for parts in zip(written, new, strict=True)]
            query_BH1D = self._query(layer.self_attn, normal_B1W)
            read_BH1D = scaled_dot_product_attention(query_BH1D, written[0], written[1], scale=1.0)
            states_B1W = states_B1W + layer.self_attn.out_proj(read_BH1D.flatten(1))[:, None]
            normal_B1W = layer.encoder_attn_layer_norm(states_B1W)
            queries.append(self._query(layer.encoder_attn, normal_B1W))
            # On so many keys in bfloat16, the fused kernel takes a CPU four times as long.
            read_BH1D = (queries[-1] @ heard[0].mT).softmax(3) @ heard[1]
            states_B1W = states_B1W + layer.encoder_attn.out_proj(read_BH1D.flatten(1))[:, None]
            inner_B1I = layer.activation_fn(layer.fc1(layer.final_layer_norm(states_B1W)))
            states_B1W = states_B1W + layer.fc2(inner_B1I)
        aligning_BA1D = torch.stack([queries[layer][:, head] for layer, head in self._heads], 1)
        self._queries_BALD = torch.cat([self._queries_BALD, aligning_BA1D], 2)
        states_BW: Tensor = decoder.layer_norm(states_B1W)[:, 0]
        return states_BW

    def logits(self, states_BW: Tensor) -> Tensor:
        logits_BV: Tensor = self._output(states_BW).float()
        return logits_BV

    def attention(self, row: int, tokens: int, frames: int) -> Array:
        """(L, F): where the aligning heads listened, for the tokens before the latest."""
        keys_AFD = torch.stack([self._heard[n][0][row, head, :frames] for n, head in self._heads])
        queries_ALD = self._queries_BALD[row, :, -tokens - 1 : -1].float()
        return (queries_ALD @ keys_AFD.float().mT).softmax(2).mean(0).cpu().numpy()

    def keep(self, rows: list[int]) -> None:
        for pair in (*self._heard, *self._written):
            pair[:] = [part[rows] for part in pair]
        self._queries_BALD = self._queries_BALD[rows]

    def _pair(self, attention: Any, states_BLW: Tensor) -> list[Tensor]:
        return [self._by_head(each(states_BLW)) for each in (attention.k_proj, attention.v_proj)]

    def _query(self, attention: Any, states_B1W: Tensor) -> Tensor:
        return self._by_head(attention.q_proj(states_B1W) * attention.scaling)

    def _by_head(self, states_BLW: Tensor) -> Tensor:
        states_BLHD = states_BLW.view(*states_BLW.shape[:2], self._head_count, -1)
        return states_BLHD.transpose(1, 2).contiguous()


def _packed(stretches_S2: Array, room: int) -> Iterator[Array]:
    """Runs of stretches that fit a window."""
    first, filled = 0, 0
    for number, length in enumerate(np.diff(stretches_S2)[:, 0]):
        if filled and filled + length > room:
            yield stretches_S2[first:number]
            first, filled = number, 0
        filled += length
    if filled:
        yield stretches_S2[first:]


def _aligned(attention_LF: Array) -> Array:
    """A frame for each token, never going back, with the most attention in all."""
    totals_LF = np.log(uniform_filter1d(attention_LF, 5, axis=1).clip(0) + 1e-4)
    for token in range(1, len(totals_LF)):
        totals_LF[token] += np.maximum.accumulate(totals_LF[token - 1])
    frames = [totals_LF.shape[1] - 1]
    for totals_F in totals_LF[::-1]:
        frames.append(int(totals_F[: frames[-1] + 1].argmax()))
    return np.array(frames[:0:-1])
