"""The devices that `--gpus` names."""

from reelcache.features.common.errors import UsageError


def parse_gpus(gpus: str | None) -> list[int] | None:
    """The numbers in `--gpus`, or None for all."""
    if gpus is None or gpus == "all":
        return None
    if gpus in ("none", "cpu"):
        return []
    words = [word.strip() for word in gpus.split(",")]
    if not all(word.isdecimal() for word in words):
        raise UsageError(f"--gpus takes numbers such as 0,2, or all, or none; not {gpus!r}.")
    return sorted({int(word) for word in words})


def local_devices(gpus: str | None) -> list[str]:
    """The chosen GPUs as torch names them, or the CPU if there are none."""
    chosen = parse_gpus(gpus)
    if chosen == []:
        return ["cpu"]
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if chosen and chosen[-1] >= count:
        raise UsageError(
            f"--gpus names GPU {chosen[-1]}, but torch sees {count} here, numbered from 0. "
            "`reelcache doctor` lists them."
        )
    return [f"cuda:{number}" for number in chosen or range(count)] or ["cpu"]
