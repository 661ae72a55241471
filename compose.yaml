# MODEL_DIR=/path/to/checkpoint docker compose up
# Set KERNELS_FOR to that model's name on the hub if its heads are not 128 wide in bfloat16; see docs/deployment.md.
services:
  aserve:
    build:
      context: .
      args:
        MODEL: ${KERNELS_FOR:-}
    command: ["--model", "/models/model", "--served-model-name", "${MODEL_NAME:-model}"]
    ports:
      - "127.0.0.1:30000:30000" # Add --api-key to the command before you publish it more widely.
    volumes:
      - ${MODEL_DIR:?set MODEL_DIR to the folder of a checkpoint}:/models/model:ro
      - cache:/cache
    read_only: true
    tmpfs:
      - /tmp:exec # Triton loads the launcher that it compiles there.
    init: true
    restart: unless-stopped
    stop_grace_period: 60s # Running requests drain after SIGTERM.
    ulimits:
      nofile: 65536
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  cache:
