# From the top of the repository: docker build -f deploy/Dockerfile -t cisa .
FROM python:3.15-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends iproute2 libcap2-bin libpcap0.8 nftables \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --home-dir /var/lib/cisa --create-home cisa \
    && install -d -o cisa -m 700 /var/cache/cisa

COPY pyproject.toml README.md /src/
COPY cisa /src/cisa
# A container's user other than root gets a capability only from a file, and such a file cannot be executed
# if the container lacks the capability. NET_RAW therefore goes on a copy of the interpreter.
RUN pip install --no-cache-dir '/src[nats]' \
    && rm -rf /src \
    && cp -L /usr/local/bin/python3 /usr/local/bin/python3-capture \
    && setcap cap_net_raw+ep /usr/local/bin/python3-capture \
    && setcap cap_net_admin+ep /usr/sbin/nft
COPY deploy/docker/cisa.toml /etc/cisa/cisa.toml
COPY deploy/docker/entrypoint.sh /usr/local/bin/cisa-entrypoint

USER cisa
ENV STATE_DIRECTORY=/var/lib/cisa XDG_CACHE_HOME=/var/cache
RUN cisa compile
VOLUME /var/lib/cisa
EXPOSE 9470 5514 5514/udp 2055/udp
ENTRYPOINT ["cisa-entrypoint"]
CMD ["run", "--config", "/etc/cisa/cisa.toml"]
