# Routers and bootstrap servers, without torch. From the repository's root:
#   docker build -f deploy/docker/router.Dockerfile -t kvrelay-router .
FROM python:3.11-slim-bookworm AS build
RUN python -m venv /opt/kvrelay
ENV PATH=/opt/kvrelay/bin:$PATH
WORKDIR /src
COPY pyproject.toml constraints.txt deploy/docker/without_torch.py ./
RUN python without_torch.py media modelscope otel > requirements.txt
RUN pip install --constraint constraints.txt --requirement requirements.txt
COPY README.md LICENSE ./
COPY kvrelay kvrelay
RUN pip install --no-deps .

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --create-home kvrelay
COPY --from=build /opt/kvrelay /opt/kvrelay
ENV PATH=/opt/kvrelay/bin:$PATH
USER 10001
ENTRYPOINT ["kvrelay"]
