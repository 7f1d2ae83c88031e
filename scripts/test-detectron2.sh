#!/bin/sh
# Tests the detectron2 and spaCy extractors for real. Neither detectron2 nor spaCy's English
# model is on PyPI, so they get a conda-forge environment of their own.
set -eu
cd "$(dirname "$0")/.."
environment="$PWD/.venv-detectron2"

if [ ! -e "$environment/.complete" ]; then
    command -v micromamba >/dev/null || { echo "This needs micromamba on the PATH." >&2; exit 2; }
    micromamba create --yes --quiet --prefix "$environment" --override-channels --channel conda-forge \
        python=3.12 'detectron2=*=cpu*' 'setuptools<82' torchvision spacy spacy-model-en_core_web_sm pip
    "$environment/bin/python" -m pip install --quiet \
        av hypothesis platformdirs pydantic pytest pyyaml rich safetensors soxr
    touch "$environment/.complete"
fi
# Set so that a missing library fails the tests, which would otherwise skip.
REELCACHE_TEST_EXTRAS=1 exec "$environment/bin/python" -m pytest tests/extract/test_extras.py "$@"
