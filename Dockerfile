# Two targets: cpu (the default) and cuda. See docs/docker.md.

ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS common
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --no-create-home gpucluster \
    && install -d -o gpucluster /data \
    && install -d -m 1777 /cache
COPY docker/requirements-cpu.txt /opt/
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --no-deps -r /opt/requirements-cpu.txt
COPY docker/launch.sh /usr/local/bin/gpucluster
RUN chmod 755 /usr/local/bin/gpucluster && ln -s gpucluster /usr/local/bin/python
VOLUME /cache
WORKDIR /data

FROM common AS wheel
COPY . /source
# A wheel preserves file modes, and the checkout may be readable only by its owner.
RUN chmod -R a+rX /source \
    && /opt/venv/bin/pip wheel --no-cache-dir --no-deps --no-build-isolation -w /wheel /source

# No CUDA base image is needed: wheels provide the libraries and the host provides the driver.
FROM common AS cuda
COPY docker/requirements-cuda.txt /opt/
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps -r /opt/requirements-cuda.txt
COPY --from=wheel /wheel /opt/wheel
RUN /opt/venv/bin/pip install --no-cache-dir --no-index /opt/wheel/*.whl && /opt/venv/bin/pip check
# With "auto", omitting `--gpus all` would silently fall back to the CPU.
ENV GPUCLUSTER_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
ENTRYPOINT ["gpucluster"]
CMD ["--help"]

FROM common AS cpu
COPY --from=wheel /wheel /opt/wheel
RUN /opt/venv/bin/pip install --no-cache-dir --no-index /opt/wheel/*.whl && /opt/venv/bin/pip check
USER 1000:1000
ENTRYPOINT ["gpucluster"]
CMD ["--help"]
