"""Small layers that several models share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm as AnyBatchNorm

from reelcache.train.videoqa.layers.padding import on_real
from reelcache.train.videoqa.settings import VideoQASettings


def in_float32(tensor: Tensor) -> torch.autocast:
    """Turns autocast off on this tensor's device."""
    return torch.autocast(tensor.device.type, enabled=False)


def normalise(rows: Tensor) -> Tensor:
    """Layer normalisation without parameters."""
    return functional.layer_norm(rows, rows.shape[-1:])


def masked_softmax(logits: Tensor, mask: Tensor, dim: int) -> Tensor:
    """Finite, and uniform, where the mask leaves nothing."""
    return logits.masked_fill(~mask, torch.finfo(logits.dtype).min).softmax(dim)


def initialise_as_xavier(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)


def project_frames(layer: Callable[[Tensor], Tensor], appearance_BCFD: Tensor) -> Tensor:
    """`layer` on every frame; once a clip where MCR repeats one vector across its frames."""
    repeated = appearance_BCFD.stride(2) == 0
    projected = layer(appearance_BCFD[:, :, :1] if repeated else appearance_BCFD)
    return projected.expand(-1, -1, appearance_BCFD.shape[2], -1)


class DroppedWeight(nn.Module):
    """A square matrix under weight dropout; calling it draws one, to multiply from the right."""

    def __init__(self, width: int, settings: VideoQASettings) -> None:
        super().__init__()
        initial_WW = torch.empty(width, width).uniform_(-(width**-0.5), width**-0.5)
        self.weight = nn.Parameter(initial_WW, requires_grad=settings.train_attention)
        self.dropout = nn.Dropout(0.3)

    def forward(self) -> Tensor:
        dropped_WW: Tensor = self.dropout(self.weight)
        return dropped_WW


class MaskedBatchNorm(nn.BatchNorm1d):
    """Batch norm over real rows. With fewer than two it falls back on its running statistics.

    With `by_position`, each index of a (B, K, W) input's second axis has its own batch statistics.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int, by_position: bool = False) -> None:
        super().__init__(width)
        self.by_position = by_position

    def forward(self, rows: Tensor, real: Tensor) -> Tensor:  # type: ignore[override]
        rows_BKW = rows.float().reshape(
            -1, rows.shape[1] if self.by_position else 1, rows.shape[-1]
        )
        mean, variance = self.running_mean, self.running_var
        if self.training:
            real_BK1 = real.reshape(*rows_BKW.shape[:2], 1)
            count_K1 = real_BK1.sum(0)
            share_BK1 = real_BK1 / count_K1.clamp(min=1)
            mean_KW = (rows_BKW * share_BK1).sum(0)
            variance_KW = ((rows_BKW - mean_KW).square() * share_BK1).sum(0)
            mean = torch.where(count_K1 > 1, mean_KW, mean)
            variance = torch.where(count_K1 > 1, variance_KW, variance)
            if self.track_running_stats:
                self._track(mean_KW.detach(), variance_KW.detach(), count_K1)
        scale = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul(self.bias - mean * scale, rows_BKW, scale).view(rows.shape)

    def _track(self, mean_KW: Tensor, variance_KW: Tensor, count_K1: Tensor) -> None:
        """One update, as strong as the K that separate passes would make."""
        updates = (count_K1 > 1).sum()
        share_K1 = (count_K1 > 1) / updates.clamp(min=1)
        unbiased_KW = variance_KW * count_K1 / (count_K1 - 1).clamp(min=1)
        momentum = 1 - torch.pow(0.9, updates.float())
        self.running_mean.lerp_((mean_KW * share_K1).sum(0), momentum)
        self.running_var.lerp_((unbiased_KW * share_K1).sum(0), momentum)


class MLP(nn.Module):
    """The MCR paper's: linear, batch norm, ReLU. Rows that are not real give zeros."""

    def __init__(self, width_in: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width_in, width, bias=False)  # the norm would remove a bias
        self.norm = MaskedBatchNorm(width)

    def forward(self, rows: Tensor, real: Tensor) -> Tensor:
        return on_real(lambda kept, mask: self.norm(self.linear(kept), mask).relu(), rows, real)


@contextmanager
def untracked_statistics(module: nn.Module) -> Iterator[None]:
    """Scoring reads unaltered inputs, so altered ones must not reach the running statistics."""
    norms = [m for m in module.modules() if isinstance(m, AnyBatchNorm) and m.track_running_stats]
    for norm in norms:
        norm.track_running_stats = False
    try:
        yield
    finally:
        for norm in norms:
            norm.track_running_stats = True


class Head(nn.Module):
    """B2A's and HCRN's last layers. No model ends in a bias, which cannot change a ranking."""

    def __init__(self, width_in: int, settings: VideoQASettings) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.15)
        self.hidden = nn.Linear(width_in, settings.width)
        self.norm = MaskedBatchNorm(settings.width, settings.structure.norm_by_position)
        self.out = nn.Linear(settings.width, 1, bias=False)

    def forward(self, parts: list[Tensor], valid_BK: Tensor) -> Tensor:
        joined_BKD = torch.cat([part.expand(*valid_BK.shape, -1) for part in parts], -1)
        hidden_BKW = self.norm(functional.elu(self.hidden(self.dropout(joined_BKD))), valid_BK)
        scores_BK1: Tensor = self.out(self.dropout(hidden_BKW))
        return scores_BK1[..., 0]


class Classifier(nn.Module):
    """Scores the classes, or the open answers, from the video as the question sees it."""

    def __init__(self, width_in: int, classes: int, settings: VideoQASettings) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.15 * settings.dropout_scale)
        self.out = nn.Linear(width_in, classes)

    def forward(self, fused_BD: Tensor) -> Tensor:
        scores_BK: Tensor = self.out(self.dropout(normalise(fused_BD)))
        return scores_BK
