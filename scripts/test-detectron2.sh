#!/bin/sh
# Tests in the CPU image's conda-forge environment. It has detectron2 and spaCy's English model,
# which are not on PyPI, and the oldest torch that setup.cfg allows.
set -eu
cd "$(dirname "$0")/.."
environment="$PWD/.venv-detectron2"

if [ ! -e "$environment/.complete" ]; then
    command -v micromamba >/dev/null || { echo "This needs micromamba on the PATH." >&2; exit 2; }
    micromamba create --yes --quiet --prefix "$environment" --override-channels --channel conda-forge \
        --file docker/conda-cpu.txt
    "$environment/bin/python" -m pip install --quiet \
        av fastcrc hypothesis platformdirs pydantic pytest pyyaml rich safetensors scipy soxr \
        timm transformers
    touch "$environment/.complete"
fi
# Set so that a missing library fails the tests, which would otherwise skip.
REELCACHE_TEST_EXTRAS=1 exec "$environment/bin/python" -m pytest tests/extract/test_extras.py \
    tests/extract/test_runtime.py tests/extract/test_plain_passes.py::test_mask_rcnn "$@"
