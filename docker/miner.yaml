# docker compose --env-file .env -f docker/miner.yaml up -d
name: grail-miner
services:
  miner:
    extends: {file: common.yaml, service: node}
    image: ${MINER_IMAGE:-grail-miner}
    build:
      target: miner
      args: {TORCH_INDEX: "${TORCH_INDEX:-}"}
    hostname: miner # a node's lease knows it by this, so it must outlive the container
    command: [mine]
    ports: ["127.0.0.1:${HOST_PORT:-9101}:9100"]
volumes:
  state:
