# docker build -t reelcache .                              for NVIDIA GPUs
# docker build -t reelcache --build-arg VARIANT=cpu .      for CPUs
#
# torch carries the CUDA libraries, so the base needs none.
ARG BASE_IMAGE=debian:bookworm-slim
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2.3.2
ARG VARIANT=cuda

FROM ${MICROMAMBA_IMAGE} AS micromamba

FROM ${BASE_IMAGE} AS conda
ARG VARIANT
COPY --from=micromamba /bin/micromamba /usr/local/bin/micromamba
COPY --from=micromamba /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY docker/conda-${VARIANT}.txt /tmp/conda.txt
RUN micromamba create --yes --quiet --prefix /opt/env \
        --override-channels --channel conda-forge --file /tmp/conda.txt
COPY docker/requirements*.txt /tmp/

# conda-forge has matching CPU builds of torch and detectron2.
FROM conda AS torch-cpu

# PyPI has no detectron2, so this takes the CPU image's, without the extension that is compiled
# for another torch. That only serves deformable convolutions and rotated boxes.
FROM conda AS torch-cuda
RUN micromamba create --yes --quiet --prefix /tmp/cpu --no-deps --override-channels \
        --channel conda-forge 'detectron2=0.6=cpu_py312*_17' \
    && rm /tmp/cpu/lib/python3.12/site-packages/detectron2/_C.*.so \
    && mv /tmp/cpu/lib/python3.12/site-packages/detectron2* /opt/env/lib/python3.11/site-packages \
    && /opt/env/bin/python -m pip install --no-cache-dir --constraint /tmp/requirements.txt \
        --requirement /tmp/requirements-cuda.txt
COPY docker/detectron2_extension.py /opt/env/lib/python3.11/site-packages/detectron2/_C.py

# hadolint ignore=DL3006
FROM torch-${VARIANT} AS build
RUN /opt/env/bin/python -m pip install --no-cache-dir --requirement /tmp/requirements.txt
COPY . /src
RUN /opt/env/bin/python -m pip install --no-cache-dir --constraint /tmp/requirements.txt "/src[decord]"

FROM ${BASE_IMAGE}
COPY --from=build /opt/env /opt/env
RUN useradd --uid 1000 --home-dir /cache --no-create-home reelcache \
    && install -d -m 1777 /cache \
    && install -d -o reelcache -g reelcache /store /videos /work
# Everything downloaded or remembered lies under /cache. With USER set, torch needs no entry in
# /etc/passwd, so `--user "$(id -u):$(id -g)"` works for any caller.
ENV PATH=/opt/env/bin:$PATH \
    HOME=/cache \
    XDG_CACHE_HOME=/cache \
    USER=reelcache \
    SSL_CERT_FILE=/opt/env/ssl/cacert.pem \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
VOLUME ["/videos", "/store", "/cache"]
WORKDIR /work
ENTRYPOINT ["reelcache"]
CMD ["--help"]
