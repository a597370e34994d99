# From the repository's root: docker build -f deploy/Dockerfile -t trunkline:0.1.0 .
FROM rust:1-trixie AS build
WORKDIR /source
COPY . .
RUN make deb

# Its rdma-core has the providers of newer adapters.
FROM debian:trixie-slim
COPY --from=build /source/target/release/trunkline_*.deb /tmp/
# A fixed id lets the host's directories and secrets be given to the service.
RUN groupadd --gid 7470 trunkline \
    && useradd --uid 7470 --gid 7470 --no-create-home --shell /usr/sbin/nologin trunkline \
    && apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers /tmp/trunkline_*.deb \
    && rm -r /tmp/trunkline_*.deb /var/lib/apt/lists/* \
    && install -d -o trunkline -g trunkline /run/trunkline
USER 7470:7470
EXPOSE 7470 9470
ENTRYPOINT ["trunkline"]
CMD ["serve"]
