"""A vision-language model with its own processor, writing greedily."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoProcessor, StoppingCriteriaList

from reelcache.extract.engine.device import has_bfloat16, kernel_choices
from reelcache.extract.engine.runtime import Runtime
from reelcache.features.common.errors import UsageError
from reelcache.features.common.rows import Array
from reelcache.features.weights.library import Weights
from reelcache.features.weights.transformers_files import load_companion, load_model


def load_generator(weights: Weights, mapping: Any, runtime: Runtime) -> Any:
    """A model that writes text, on the device and wholly in one precision."""
    precision = runtime.settings.precision
    if precision == "auto":  # language models are trained in bfloat16, and overflow float16
        precision = "bfloat16" if has_bfloat16(runtime.device) else "float32"
    return load_model(weights, mapping, precision).eval().to(runtime.device)


class CaptionWriter:
    def __init__(
        self, weights: Weights, runtime: Runtime, prompt: str, stills: int, max_tokens: int
    ) -> None:
        self._processor = processor = load_companion(AutoProcessor, weights)
        self._prompt: str | None = None
        if (marker := getattr(processor, "image_token", None)) and str(marker) in prompt:
            raise UsageError(
                f"{marker} marks a picture for this model, so leave it out of the text."
            )
        if getattr(processor, "chat_template", None):
            content = [*[{"type": "image"}] * stills, {"type": "text", "text": prompt}]
            self._prompt = processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True
            )
        elif stills > 1:
            raise UsageError("it has no chat template, so it takes one picture; set stills=1.")
        if getattr(getattr(processor, "image_processor", None), "do_image_splitting", False):
            processor.image_processor.do_image_splitting = False  # as it is for a video's frames

        self._model = load_generator(weights, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, runtime)
        self._runtime, self._batch_size = runtime, runtime.batch_size(16, 16)
        self._max_tokens = max_tokens

    @property
    def takes_prompts(self) -> bool:
        return self._prompt is not None

    def write(self, videos: Sequence[Array], is_complete: Callable[[str], bool]) -> list[list[str]]:
        """A text for each (S, H, W, 3) entry of each video, written until it `is_complete`.

        Pictures of one size give equally long prompts, so they share batches without padding.
        """
        texts: list[list[str]] = [[] for _ in videos]
        by_shape: dict[tuple[int, ...], list[tuple[Array, list[str]]]] = defaultdict(list)
        for stills_CSHW3, own in zip(videos, texts, strict=True):
            by_shape[stills_CSHW3.shape[1:]] += [(stills, own) for stills in stills_CSHW3]
        batch_size = self._runtime.reduced(self._batch_size)
        for entries in by_shape.values():
            for start in range(0, len(entries), batch_size):
                stills, owners = zip(*entries[start : start + batch_size], strict=True)
                for own, text in zip(owners, self._write(stills, is_complete), strict=True):
                    own.append(text)
        return texts

    def score_letters(self, stills_CSHW3: Array, letters: str) -> Array:
        """(C, K): the log probability that the answer to the prompt is each of the letters."""
        inputs = self._inputs(list(stills_CSHW3), begun=" Answer:")
        first = self._generate(inputs, 1, return_dict_in_generate=True, output_logits=True)
        log_p_CV = first.logits[0].float().log_softmax(1).cpu()
        encode = partial(self._processor.tokenizer.encode, add_special_tokens=False)
        spellings = [list({encode(letter)[-1], encode(f" {letter}")[-1]}) for letter in letters]
        return torch.stack([log_p_CV[:, ids].logsumexp(1) for ids in spellings], 1).numpy()

    def _write(
        self, stills_CSHW3: Sequence[Array], is_complete: Callable[[str], bool]
    ) -> list[str]:
        inputs = self._inputs(stills_CSHW3)
        repeats_prompt = self._prompt and not self._model.config.is_encoder_decoder
        first = inputs["input_ids"].shape[1] if repeats_prompt else 0

        def written(ids_CL: Tensor) -> list[str]:
            return list(self._processor.batch_decode(ids_CL[:, first:], skip_special_tokens=True))

        def stops(ids_CL: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.tensor(list(map(is_complete, written(ids_CL))), device=ids_CL.device)

        criteria = StoppingCriteriaList([stops])
        return written(self._generate(inputs, self._max_tokens, stopping_criteria=criteria))

    def _inputs(self, stills_CSHW3: Sequence[Array], begun: str = "") -> Any:
        """`begun` is the start of the model's reply."""
        pictures = [[Image.fromarray(still) for still in stills] for stills in stills_CSHW3]
        given: dict[str, Any] = {"images": [stills[0] for stills in pictures]}
        if self._prompt:
            start = self._processor.tokenizer.bos_token
            given = {"images": pictures, "text": [self._prompt + begun] * len(pictures)}
            given["add_special_tokens"] = not (start and self._prompt.startswith(start))
        return self._processor(**given, return_tensors="pt")

    @torch.inference_mode()
    def _generate(self, inputs: Any, max_tokens: int, **options: Any) -> Any:
        with kernel_choices(self._runtime.device):
            return self._model.generate(
                **inputs.to(device=self._model.device, dtype=self._model.dtype),
                do_sample=False,
                disable_compile=True,  # on CUDA, some models would compile for each prompt's length
                max_new_tokens=max_tokens,
                **options,
            )
