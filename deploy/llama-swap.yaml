# llama-swap --config llama-swap.yaml
healthCheckTimeout: 900 # seconds for a model to load

macros:
  # llama-swap kills a server 5 seconds after asking it to stop, which may cut short the last save of --slot-save-path.
  expertd: expertd serve --port ${PORT} --shutdown-seconds 2

models:
  gpt-oss-120b:
    cmd: ${expertd} --alias ${MODEL_ID} /models/gpt-oss-120b.gguf
    proxy: http://127.0.0.1:${PORT}
  qwen3-30b-a3b:
    cmd: ${expertd} --alias ${MODEL_ID} /models/qwen3-30b-a3b.gguf
    proxy: http://127.0.0.1:${PORT}
