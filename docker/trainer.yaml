# docker compose --env-file .env -f docker/trainer.yaml up -d
name: grail-trainer
services:
  trainer:
    extends: {file: common.yaml, service: node}
    stop_grace_period: 10m # to save its state
    hostname: trainer # a node's lease knows it by this, so it must outlive the container
    command: [train] # under the GRAIL_REVISION of .env, or else that of its run
    ports: ["127.0.0.1:${HOST_PORT:-9103}:9100"]
volumes:
  state:
