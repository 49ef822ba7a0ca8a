ARG BASE_IMAGE=debian:bookworm-slim
FROM ${BASE_IMAGE}

# Slim images lack the folder for manual pages, in which Java's package makes links.
RUN mkdir -p /usr/share/man/man1 \
    && apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        curl default-jre-headless libnss-wrapper procps python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home spark \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH LANG=C.UTF-8
WORKDIR /opt/sparkdl

# The dependencies come before the source, so that an edit does not fetch Spark again.
COPY pyproject.toml ./
RUN --mount=type=secret,id=pip_cert \
    if [ -s /run/secrets/pip_cert ]; then export PIP_CERT=/run/secrets/pip_cert; fi \
    && python -c 'import sys, tomllib; p = tomllib.load(sys.stdin.buffer); \
print(*p["build-system"]["requires"], *p["project"]["dependencies"], sep="\n")' <pyproject.toml >requirements.txt \
    && pip install --quiet --no-cache-dir --use-pep517 --requirement requirements.txt

COPY README.md ./
COPY conf conf
COPY jobs jobs
COPY sparkdl_criteria sparkdl_criteria
# The chmod undoes a strict umask in the clone.
RUN pip install --quiet --no-cache-dir --no-index --no-build-isolation . \
    && rm -r build sparkdl_criteria sparkdl_criteria.egg-info \
    && chmod -R a+rX /opt/sparkdl

# Kernels are for the processor that builds the image, unless KERNEL_CPU names a level such as x86-64-v3.
# Containers can only read this folder, and put any further kernels into their home.
ARG KERNEL_CPU=
ENV KERNEL_CPU=$KERNEL_CPU NUMBA_CACHE_DIR=/opt/sparkdl/kernels
RUN if [ -n "$KERNEL_CPU" ]; then export NUMBA_CPU_NAME="$KERNEL_CPU" NUMBA_CPU_FEATURES=; fi \
    && sparkdl-criteria compile \
    && chmod -R a+rX "$NUMBA_CACHE_DIR"

COPY --chmod=755 docker/entrypoint.sh ./
COPY --chmod=644 docker/cluster.conf ./
USER 10001:10001
ENTRYPOINT ["/opt/sparkdl/entrypoint.sh"]
