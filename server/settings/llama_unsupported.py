"""llama-server's flags for what expertd does not do. A test holds the list to the pinned source."""

FLAGS = frozenset(
    """
    -cl --cache-list --completion-bash
    -C --cpu-mask -Cr --cpu-range --cpu-strict -Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch
    --prio-batch --poll-batch -lcs --lookup-cache-static -lcd --lookup-cache-dynamic
    --kv-unified-per-slot -no-kvu --no-kv-unified --keep -cms --checkpoint-min-step --no-cache-idle-slots
    --context-shift -nocb --no-cont-batching
    -e --escape --no-escape -r --reverse-prompt -sp --special

    --ignore-eos -l --logit-bias -j --json-schema -jf --json-schema-file -bs --backend-sampling

    --repack -nr --no-repack -lzm --lazy-mode -ncffn --n-cpu-ffn --check-tensors --ple --shard
    --lora --lora-scaled --lora-init-without-apply --control-vector --control-vector-scaled
    --control-vector-layer-range --tags -mu --model-url -dr --docker-repo -hft --hf-token

    -mmu --mmproj-url -mmdev --mmproj-device --mtmd-batch-max-tokens --video-fps --video-timestamp-interval
    --video-ffmpeg-dir --media-path --media-allow-private-urls --tts-lang --tts-voice

    --ssl-key-file --ssl-cert-file --cors-methods --cors-headers --cors-credentials --api-prefix
    --reuse-port --sse-ping-interval --connect --connect-code
    --path --ui --webui --ui-config --webui-config --ui-config-file --webui-config-file --ui-mcp-proxy
    --webui-mcp-proxy --ui-mcp-proxy-allow-private-urls -ag --agent --tools --tools-runtime
    --allow-unauthenticated-tools --mcp-servers-config --mcp-servers-json

    --no-jinja --reasoning-budget-message --reasoning-preserve --no-reasoning-preserve --skip-chat-parsing
    --log-disable --log-prompts-dir --no-log-prefix --no-log-timestamps

    --spec-draft-threads -td --threads-draft --spec-draft-threads-batch -tbd --threads-batch-draft
    --spec-draft-cpu-mask -Cd --cpu-mask-draft --spec-draft-cpu-range -Crd --cpu-range-draft
    --spec-draft-cpu-strict --cpu-strict-draft --spec-draft-prio --prio-draft --spec-draft-poll --poll-draft
    --spec-draft-cpu-mask-batch -Cbd --cpu-mask-batch-draft --spec-draft-cpu-strict-batch
    --cpu-strict-batch-draft --spec-draft-prio-batch --prio-batch-draft --spec-draft-poll-batch
    --poll-batch-draft --spec-draft-type-k -ctkd --cache-type-k-draft --spec-draft-type-v -ctvd
    --cache-type-v-draft --spec-draft-override-tensor -otd --override-tensor-draft --spec-draft-cpu-moe -cmoed
    --cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe -ncmoed --n-cpu-moe-draft --spec-draft-n-ubatch
    --spec-draft-device -devd --device-draft --spec-draft-backend-sampling --no-spec-draft-backend-sampling
    --spec-draft-sampling --spec-synth-len --spec-synth-rates --spec-ngram-min-hits
    --spec-ngram-simple-min-hits --spec-ngram-map-k-min-hits --spec-ngram-map-k4v-min-hits

    --embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default
    --fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default
    --gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default
    """.split()  # noqa: SIM905
)

# A server that went on without one of these would be more open than its operator meant.
GUARDS = frozenset({"--ssl-key-file", "--ssl-cert-file", "--cors-methods", "--cors-headers", "--api-prefix"})

# Without one of these, clients would get other answers than the operator meant, or another model's.
ANSWERS = frozenset(
    """
    --lora --lora-scaled --control-vector --control-vector-scaled --model-url --docker-repo --mmproj-url
    --json-schema --json-schema-file --logit-bias
    """.split()  # noqa: SIM905
)

_INSTEAD = dict.fromkeys(GUARDS, "a proxy in front can do it") | dict.fromkeys(
    ("-hft", "--hf-token"), "set HF_TOKEN"
)


def named(flag: str) -> str:
    """With what to do instead, where there is a way."""
    return f"{flag} ({_INSTEAD[flag]})" if flag in _INSTEAD else flag
