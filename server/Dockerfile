ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

# clients/Dockerfile starts with the same lines, so the two images share their large layers.
WORKDIR /opt/fedasd
COPY constraints.txt ./
# The index of PyTorch's CPU build. If it is empty, pip uses PyPI, whose Linux build includes CUDA.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
RUN pip install --quiet --no-cache-dir --no-deps --constraint constraints.txt ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch
COPY pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" >requirements.txt \
    && pip install --quiet --no-cache-dir --constraint constraints.txt --requirement requirements.txt
COPY README.md ./
COPY fedasd fedasd
RUN pip install --quiet --no-cache-dir --no-deps . && useradd --uid 10001 --create-home fedasd

RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends nginx-light >/dev/null && rm -rf /var/lib/apt/lists/*
COPY server/demo.sh /usr/local/bin/demo-coordinator
RUN install -d -o fedasd -m 700 /state /exchange
USER 10001
WORKDIR /state
ENV FEDASD_CACHE=/state/cache PYTHONUNBUFFERED=1
EXPOSE 8443
HEALTHCHECK --interval=15s --start-period=120s CMD ["fedasd", "coordinator", "status", "/state/hub"]
CMD ["fedasd", "coordinator", "serve", "/state/hub"]
