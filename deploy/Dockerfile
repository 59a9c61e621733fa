# From the root of a clone: docker build -f deploy/Dockerfile -t vllm-gaudi .
# The base must be of the same Gaudi software release as the host's driver.
ARG BASE=vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/pytorch-installer-2.11.0:latest
FROM ${BASE}

WORKDIR /opt/vllm-gaudi
COPY . .
# The vLLM version. By default it is the one that suits the base's torch.
ARG VLLM=
RUN deploy/install.sh

ENV PATH=/opt/vllm-gaudi/.venv/bin:${PATH}
ENV VLLM_GAUDI_DEVICE=hpu
# Compiled recipes and downloaded models. Mount a volume here to keep them between starts.
ENV VLLM_CACHE_ROOT=/cache/vllm
ENV HF_HOME=/cache/huggingface
ENV HABANA_LOGS=/tmp/habana_logs

RUN useradd --uid 10001 --user-group --create-home vllm && install -d -o vllm -g vllm /cache
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
