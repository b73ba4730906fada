# An image that serves bundles over HTTP. It has no torch, and holds no bundle: see docs/shipping.md.
FROM python:3.11-slim

WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY offramp offramp
RUN python -m pip install --quiet --no-cache-dir ".[serve,images]"

WORKDIR /
ENV HOME=/tmp
USER 65532:65532
EXPOSE 8000
# This address is beyond loopback, so the server starts only with OFFRAMP_API_KEY or --no-auth.
ENTRYPOINT ["offramp", "serve", "--host", "0.0.0.0"]
CMD ["/bundle"]
