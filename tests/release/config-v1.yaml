# The production server.
model-path: Qwen/Qwen3-0.6B
served_model_name: "qwen"
host: 0.0.0.0
port: 8000
api-key: 0123  # Text, although it looks like a number.
allowed-origins:
  - https://chat.example
  - https://admin.example
dtype: bfloat16
tp: 2
max-model-len: 4096
mem-fraction-static: 0.85
chunked-prefill-size: -1
revision: null
trust-remote-code: yes
log-requests: true
disable-radix-cache: false
enable-metrics: true
schedule-policy: lpm
dp-size: 1
