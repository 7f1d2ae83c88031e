"""Takes the place of `detectron2._C` in the CUDA image, whose torch it was not compiled for."""


def __getattr__(name: str) -> object:
    raise AttributeError(
        f"The CUDA image's detectron2 has no deformable convolutions or rotated boxes ({name}). "
        "Choose another detector, or use the CPU image."
    )
