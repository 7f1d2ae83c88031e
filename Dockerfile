# docker build -t reelcache .                              for NVIDIA GPUs
# docker build -t reelcache --build-arg VARIANT=cpu .      for CPUs
#
# torch and detectron2 come from conda-forge, the only place with matching builds of the two.
# Those builds carry the CUDA libraries, so the base needs none.
ARG BASE_IMAGE=debian:bookworm-slim
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2.3.2

FROM ${MICROMAMBA_IMAGE} AS micromamba

FROM ${BASE_IMAGE} AS build
ARG VARIANT=cuda
COPY --from=micromamba /bin/micromamba /usr/local/bin/micromamba
COPY --from=micromamba /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY docker/conda-${VARIANT}.txt /tmp/conda.txt
# The override lets a machine without a GPU build the CUDA variant.
RUN CONDA_OVERRIDE_CUDA=12.9 micromamba create --yes --quiet --prefix /opt/env \
        --override-channels --channel conda-forge --file /tmp/conda.txt \
    && micromamba clean --all --force-pkgs-dirs --yes
COPY docker/requirements.txt /tmp/requirements.txt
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
