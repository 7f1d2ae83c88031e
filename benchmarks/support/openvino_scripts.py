"""Serial scripts on OpenVINO, from files to float16 arrays on disk.

Each network is converted once, which is not timed, and pictures and sounds have static shapes.
"""

import sys
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace

import decord
import librosa
import numpy as np
import timm
import torch
import transformers
from torchvision.transforms.v2 import functional

from benchmarks.harness import CHECKOUT
from reelcache.extract.media.sampling import Clips, Spread

sys.modules["openvino_telemetry"] = None  # OpenVINO then takes a stub, which sends nothing
import openvino  # noqa: E402

_CONVERTED = CHECKOUT / "build" / "openvino"


class _Outputs(torch.nn.Module):
    def __init__(self, model, pick):
        super().__init__()
        self.model, self.pick = model.eval(), pick

    def forward(self, *inputs):
        return self.pick(self.model, *inputs)


@dataclass
class Script:
    """Calling it with items and a precision yields each item's id and main array."""

    model: str
    at_once = 1  # items that its first pass serves

    def compiled(self, precision, *shapes):
        """For inputs of that shape, or else for texts of any length."""
        name = "-".join([self.model.replace("/", "-"), *map(str, shapes[0][1:] if shapes else ())])
        if not (path := _CONVERTED / f"{name}.xml").exists():
            example = [torch.zeros(s) for s in shapes] or [torch.ones(2, 9, dtype=int)] * 3
            converted = openvino.convert_model(self.network(), example_input=tuple(example))
            openvino.save_model(converted, path, compress_to_fp16=False)
        core = openvino.Core()
        network = core.read_model(path)
        if shapes:
            network.reshape(list(shapes[0]))
        options = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
        return core.compile_model(network, "CPU", options)


def _frames(path, indices):
    video = decord.VideoReader(str(path))
    distinct, positions = np.unique(chosen := indices(len(video)), return_inverse=True)
    frames = torch.from_numpy(video.get_batch(distinct).asnumpy()).permute(0, 3, 1, 2)
    return frames, positions.reshape(chosen.shape)


def _in_batches(eight, one, images):
    whole = len(images) // 8 * 8
    outputs = [eight(images[first : first + 8])[0] for first in range(0, whole, 8)]
    return np.concatenate(outputs + [one(image[None])[0] for image in images[whole:]])


@dataclass
class Pictures(Script):
    frames: int = 16  # of each of 8 clips; 0 takes the middle frame alone
    differences: bool = False

    def network(self):
        if self.model.startswith("timm/"):
            return timm.create_model(f"hf-hub:{self.model}", pretrained=True, num_classes=0).eval()
        model = transformers.AutoModel.from_pretrained(self.model)
        return _Outputs(getattr(model, "vision_model", model), lambda m, x: m(x).pooler_output)

    def __call__(self, paths, precision):
        is_siglip = "siglip" in self.model
        mean, std = [[0.5] * 3] * 2 if is_siglip else [(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)]
        kernel = functional.InterpolationMode["BILINEAR" if is_siglip else "BICUBIC"]
        eight = self.compiled(precision, (8, 3, 224, 224))
        one = cache(lambda: self.compiled(precision, (1, 3, 224, 224)))
        run = partial(_in_batches, eight, lambda image: one()(image))

        def read(path):
            frames, positions = _frames(path, self._indices)
            pixels = functional.resize(frames, [224, 224], kernel).float().div_(255)
            return functional.normalize(pixels, mean, std, inplace=True).numpy(), positions

        if not self.frames:
            for some in (paths[first : first + 8] for first in range(0, len(paths), 8)):
                features = run(np.concatenate([read(path)[0] for path in some]))
                yield from zip((path.name for path in some), features, strict=True)
            return
        for path in paths:
            images, positions = read(path)
            if self.differences:
                steps = np.diff(images[positions], axis=1).reshape(24, 3, 224, 224)
                yield path.name, run(steps).reshape(8, 3, -1).mean(1)
            else:
                yield path.name, run(images)[positions]

    @property
    def at_once(self):
        return 1 if self.frames else 8

    def _indices(self, count):
        indices = (Clips(8, self.frames) if self.frames else Spread(1))(count)
        return indices[:, ::5] if self.differences else indices


@dataclass
class Detections(Script):
    size: int = 400

    def network(self):
        model = transformers.AutoModelForObjectDetection.from_pretrained(self.model)
        return _Outputs(model, lambda m, x: m(x).to_tuple()[:2])

    def __call__(self, paths, precision):
        size = {"shortest_edge": self.size, "longest_edge": self.size * 1333 // 800}
        processor = transformers.AutoImageProcessor.from_pretrained(self.model, size=size)
        networks = {}
        for path in paths:
            frames, positions = _frames(path, Clips(8, 1))
            images = processor(list(frames), return_tensors="pt")["pixel_values"]
            if (shape := (1, *images.shape[1:])) not in networks:
                networks[shape] = self.compiled(precision, shape)
            outputs = [networks[shape](image.numpy()).to_tuple() for image in images.split(1)]
            logits, boxes = (torch.tensor(np.concatenate(x)) for x in zip(*outputs, strict=True))
            raw = SimpleNamespace(logits=logits, pred_boxes=boxes)
            found = processor.post_process_object_detection(raw, threshold=-1)
            yield (
                path.name,
                torch.stack([each["scores"] for each in found])[positions[:, 0]].numpy(),
            )


class Sounds(Script):
    def network(self):
        encoder = transformers.AutoModel.from_pretrained(self.model).get_encoder()
        return _Outputs(encoder, lambda m, x: m(x, output_hidden_states=True).hidden_states[:0:-1])

    def __call__(self, paths, precision):
        processor = transformers.AutoFeatureExtractor.from_pretrained(self.model)
        network = self.compiled(precision, (1, processor.feature_size, 3000))
        for path in paths:
            samples, rate = librosa.load(path, sr=16000)
            inputs = processor(samples, sampling_rate=rate, return_tensors="np")["input_features"]
            layers = network(inputs, share_outputs=True).to_tuple()
            means = [steps[0, : -(-len(samples) // 320)].mean(0) for steps in layers]
            yield path.name, means[0]


class Texts(Script):
    at_once = 32

    def network(self):
        def states(model, ids, mask, types):
            given = {"token_type_ids": types} if model.config.model_type == "bert" else {}
            return model(input_ids=ids, attention_mask=mask + 0 * types, **given).last_hidden_state

        return _Outputs(transformers.AutoModel.from_pretrained(self.model), states)

    def __call__(self, texts, precision):
        """In batches of 32, sorted by length."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        network, names = self.compiled(precision), ["input_ids", "attention_mask", "token_type_ids"]
        pairs = [(text.question, text.candidate) for text in texts]
        encoded = tokenizer(pairs, return_token_type_ids=True)
        lengths = [len(ids) for ids in encoded["input_ids"]]
        for chosen in np.split(np.argsort(lengths, kind="stable"), range(32, len(texts), 32)):
            batch = tokenizer.pad({name: [encoded[name][n] for n in chosen] for name in names})
            states = network([np.array(batch[name]) for name in names])[0]
            yield from (
                (texts[n].id, own[: lengths[n]]) for n, own in zip(chosen, states, strict=True)
            )
