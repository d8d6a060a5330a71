# docker compose -f docker/localnet.yaml up
name: grail-localnet
services:
  localnet:
    extends: {file: common.yaml, service: contained}
    command: [localnet]
    environment:
      GRAIL_REVISION: ${GRAIL_REVISION:-2}
    volumes: ["state:/state"]
volumes:
  state:
