# For a GPU box. docs/how-to/docker.md shows the .env file that this reads, and the commands.
services:
  reelcache:
    build: .
    image: reelcache
    user: "${CALLER:?Set CALLER to your user and group numbers, such as 1000:1000}"
    init: true
    shm_size: 2gb
    stop_grace_period: 1m  # to store what is finished
    environment:  # each is passed on if it is set
      - AWS_ACCESS_KEY_ID
      - AWS_SECRET_ACCESS_KEY
      - AWS_SESSION_TOKEN
      - AWS_REGION
      - AWS_DEFAULT_REGION
      - AWS_ENDPOINT_URL
      - HF_TOKEN
      - HF_ENDPOINT
      - HF_HUB_OFFLINE
    volumes:
      # Docker would make a missing folder as root, and the caller could not write to it.
      - {type: bind, source: "${VIDEOS:?Set VIDEOS to a folder}", target: /videos, read_only: true}
      - {type: bind, source: "${STORE:?Set STORE to a folder}", target: /store}
      - {type: bind, source: "${CACHE:?Set CACHE to a folder}", target: /cache}
      - {type: bind, source: ., target: /work}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
