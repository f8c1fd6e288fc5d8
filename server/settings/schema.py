"""Every setting of the server. Flags win, then EXPERTD_* variables, LLAMA_* ones and the TOML file."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from expertd.engine.protocol.config import UNLIMITED_MIB, Emulation, EngineConfig, Vision
from expertd.engine.protocol.switches import Feature
from expertd.engine.system.paths import state_dir
from expertd.server.limits import Limits
from expertd.server.sampling import Fraction, Sampling
from expertd.server.settings.base import SettingsBase
from expertd.server.settings.types import (
    Amount,
    Auto,
    AutoCount,
    Count,
    Factor,
    File,
    Frequency,
    Host,
    ImageHost,
    Items,
    Key,
    Keys,
    KvOverrides,
    KvType,
    Layers,
    Names,
    Origin,
    Parts,
    Policy,
    Positive,
    Seed,
    SequenceBreakers,
    SpecType,
    Switch,
    Template,
    TensorRules,
    auto_when,
    spelled,
)
from expertd.tuning.jobs.controller import TRIAL_SECONDS


class Settings(SettingsBase, Sampling):
    # A flag takes these three more freely than a request does.
    temperature: Annotated[float, Field(ge=0)] | None = Field(None, validation_alias="temp")
    """The sampling temperature. This and the next four settings default to the values in the model's file."""
    repeat_penalty: Positive | None = None
    """Penalize tokens that have appeared recently by this factor. 1 turns this off."""
    dry_sequence_breakers: SequenceBreakers = ("\n", ":", '"', "*")  # type: ignore[assignment]
    """A text that ends a run for DRY. Repeat the flag for each text, or write none. The defaults are a
    newline, a colon, a double quote and an asterisk."""

    model: str | None = None
    """The model to serve: a .gguf file, or a Hugging Face repo written as owner/name[@revision][:quant]."""
    hf_file: str | None = None
    """Take this file from the repo, instead of the one that matches the quantization."""
    offline: bool = False
    """Download nothing, and use only the models that are already on this machine."""
    alias: Names = None
    """The model's name in the API. You can give several names, and replies then carry the first."""
    override_kv: KvOverrides = ()
    """Replace a value in the model's metadata. The type is int, float, bool or str."""
    config: File | None = None
    """Read settings from this TOML file. Flags and variables win over it."""
    state_dir: File = Field(default_factory=state_dir)
    """The folder that holds the keys that expertd makes, stored responses, the routing logs and the tuning
    history. The default is ~/.local/state/expertd."""

    models_dir: File | None = None
    """When no model is named, serve every GGUF file in this folder, and a model from each folder below it."""
    models_preset: File | None = None
    """When no model is named, serve the models in this INI file, each with its own settings."""
    models_max: Amount = 4
    """The most models that may be loaded at once. With 0, as many are loaded as fit."""
    no_models_autoload: bool = False
    """Do not load a model when a request names it. Only POST /models/load loads one."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    """The port to listen on."""
    api_key: Keys = ()
    """A key that clients must send to use the model. If you set none, a server on loopback needs none. On any
    other address, expertd makes one and saves it as api.key in the state folder."""
    api_key_file: File | None = None
    """Read more API keys from this file, and again on SIGHUP. A line is KEY [tier=TIER] [load-models]
    [# NAME]."""
    no_api_key: bool = False
    """Make no API key, so that anyone who can reach the server can use it. Keys that you set still apply."""
    admin_key: Key | None = None
    """The key for the /admin routes. By default expertd makes one and saves it as admin.key in the state
    folder."""
    metrics_key: Key | None = None
    """A key for Prometheus. It opens /metrics and /status, and cannot use or change the model."""
    guard_metrics: bool = False
    """Require a key for /metrics and /status even if the server has no API key and no metrics key."""
    no_metrics: bool = False
    """Do not serve /metrics."""
    no_slots: bool = False
    """Do not serve /slots."""
    no_webui: bool = False
    """Do not serve the status page, or /status."""
    allowed_hosts: Items[Host] = ()
    """The public host names that the server answers to, such as llm.example.com or *.example.com."""
    cors_origins: Items[Origin] = ()
    """The web pages that may call the API, such as https://chat.example.com. Write localhost to allow any
    local page, or * to allow every page."""

    max_body_mib: Count = Limits.max_body_mib
    """The largest request body that the server accepts."""
    max_json_depth: Annotated[int, Field(ge=8, le=256)] = Limits.max_json_depth
    """How deeply the JSON in a request may be nested."""
    max_json_values: Count = Limits.max_json_values
    """The most values that the JSON in a request may hold. Each token id counts as one value."""
    max_messages: Count = Limits.max_messages
    """The most messages that one request may hold."""
    max_tools: Amount = Limits.max_tools
    """The most tools that one request may offer."""
    max_stops: Amount = Limits.max_stops
    """The most stop strings that one request may hold. The same limit applies to stop tokens."""
    max_stop_chars: Count = Limits.max_stop_chars
    """The most characters that a stop string may have."""
    max_choices: Count = Limits.max_choices
    """The most replies that one request may ask for, counted as n times the number of prompts."""
    max_inputs: Count = Limits.max_inputs
    """The most texts that one request for embeddings or reranking may hold."""
    max_schema_chars: Count = Limits.max_schema_chars
    """The most characters that a request's tools may have. The same limit applies to its response schema and
    to its grammar."""
    max_prompt_chars: Auto[Count] = None
    """The most characters that a prompt may have. With auto, the limit is 32 characters for each token of
    context."""
    max_images: Count = Limits.max_images
    """The most images that one request may hold, if the model can read images."""
    max_image_mib: Count = Limits.max_image_mib
    """The largest image file that the server accepts."""
    max_image_pixels: Count = Vision.max_pixels
    """The most pixels that one image may have."""
    max_logprob_entries: Count = Limits.max_logprob_entries
    """The most logprobs, alternatives included, that the server returns for one request that is not
    streamed."""
    response_store_mib: Amount = 256
    """The most disk space that past responses may take in the state folder, so that previous_response_id and
    item_reference can name them. With 0, none are stored."""
    response_store_days: Positive = 30
    """Delete a stored response once it has not been used for this many days."""
    max_queue: Amount = Limits.max_queue
    """How many requests may wait for their turn. Any further request is refused with status 429."""
    max_queue_mib: Annotated[Count | None, auto_when()] = None
    """How much RAM the requests that run or wait may hold together. With auto, it is 512 or 16 times
    --max-body-mib, whichever is more."""
    template_seconds: Positive = 20
    """How long the server may spend on the chat template and the grammar of one request. A long
    history gets more."""
    client_seconds: Positive = 60
    """How long a client may take to send its request, and how long it may go without reading its reply."""

    device: Annotated[str, spelled(none="cpu")] = "auto"
    """Where the model runs: auto, cpu, emulated, or GPU names such as CUDA0,CUDA1. Run `expertd serve
    --list-devices` to see the names."""
    rpc: Items[str] = ()
    """Use these llama.cpp RPC servers as devices."""
    moe_cache_mib: Auto[Amount] = None
    """How much GPU memory the expert cache takes. A size above 0 keeps the experts in RAM even if the model
    would fit on the GPU, and 0 turns the cache off. With auto, the cache takes the memory that is left."""
    moe_cache_flexible: bool = False
    """Treat --moe-cache-mib as a starting size only. The cache then takes less if that size does not fit, and
    tuning may change it."""
    moe_cache_cpu_share: Auto[Fraction] = None
    """The fraction of cache misses that the CPU computes. The other misses are uploaded to the GPU. With
    auto, expertd follows the speeds of the CPU and the link."""
    moe_cache_policy: Auto[Policy] = None
    """How the cache handles a miss. The classlru policy gives the CPU a fixed share of the misses. The value
    policy decides for each miss, so it needs the share left at auto."""
    n_gpu_layers: Layers = None
    """How many layers go on the GPU. Write a number, all or auto."""
    cpu_moe: bool = False
    """Keep the experts of every layer in RAM."""
    n_cpu_moe: Auto[Amount] = None
    """Keep the experts of the first N layers in RAM."""
    override_tensor: TensorRules = ()
    """Put the tensors whose names match the pattern on a buffer type, as in exps=CPU."""
    tensor_split: Parts = ()
    """The proportions in which the layers are divided between the GPUs, such as 3,1."""
    split_mode: Literal["none", "layer", "row", "tensor"] = "layer"
    """How to use several GPUs. With layer, the layers are spread over them, and with none, only one GPU is
    used. The row and tensor modes are refused if there are several GPUs."""
    main_gpu: Annotated[int, Field(ge=-1)] = 0
    """Which of the chosen GPUs to use with --split-mode none. The first is 0."""
    fit_target: Auto[Amount] = None
    """How much memory to leave free on each GPU. With auto, this is an eighth of the largest GPU's memory,
    and at most 1024 MiB."""
    load_mode: Auto[Literal["none", "mmap", "mlock", "mmap+mlock", "dio"]] = None
    """How the weights are loaded into RAM. With auto, the file is mapped and the experts are pinned, which
    makes uploads faster. The modes none, mlock and dio pin a copy of them, and take much longer to load. The
    modes mmap and mmap+mlock do not pin them."""
    no_host: bool = False
    """Never put weights in pinned memory."""
    expert_ram: Auto[Amount] = None
    """The most MiB of experts to keep in RAM. The others are read from disk as they are needed. With auto,
    that happens only if RAM is short. With 0, the system's page cache decides instead, which is slower."""
    no_kv_offload: bool = False
    """Keep the KV cache in RAM, and compute attention on the CPU."""
    no_op_offload: bool = False
    """While a prompt is read, let the CPU compute the experts that are in RAM instead of uploading them."""
    disable: Items[Feature] = ()
    """Turn off these optimizations, to measure one or to rule it out as the cause of a fault. None of them
    changes the model's output."""
    numa: Literal["distribute", "isolate", "numactl"] | None = None
    """How threads are placed on a machine with several NUMA nodes. They are spread over all nodes
    (distribute), kept on one (isolate), or placed as numactl says (numactl)."""

    ctx_size: Annotated[Amount | None, auto_when("-1")] = None
    """The size of the context in tokens, which all requests share. With 0 it is the model's trained context,
    and with auto it is as much of that as fits."""
    kv_step: Amount = EngineConfig.kv_step
    """The KV cache grows and shrinks by this many tokens at a time. With 0, all of it is allocated at
    start."""
    parallel: Annotated[Annotated[int, Field(ge=1, le=128)], spelled(auto=4, **{"-1": 4})] = 4
    """How many requests the server works on at once."""
    cache_ram: Annotated[Auto[Amount], spelled(**{"-1": UNLIMITED_MIB})] = None
    """How much RAM may hold idle conversations that have left the KV cache. With auto this is up to 8192 MiB,
    and with -1 it is all the RAM that is left."""
    share_prefixes: bool = False
    """Reuse one API key's prompts for another's requests. Each key can then confirm a guess at what the
    others sent."""
    slot_save_path: File | None = None
    """Save conversations in this folder, so that they outlive a sleep, a restart or a crash. The files hold
    what users wrote."""
    slot_save_mib: Amount = EngineConfig.slot_save_mib
    """The most disk space that the saved conversations of all models may take together. With 0, none are
    saved."""
    threads: AutoCount = None
    """How many CPU threads generate tokens, which includes computing the CPU's share of the misses. With auto
    there is one for each physical core."""
    threads_batch: AutoCount = None
    """How many CPU threads work on a batch of several tokens, such as a prompt."""
    batch_size: AutoCount = None
    """The most tokens that one batch may hold."""
    ubatch_size: AutoCount = None
    """How many tokens of a prompt are processed in one chunk. With auto, expertd chooses a chunk size for
    each prompt, up to --batch-size."""
    min_ubatch_size: Count = EngineConfig.min_ubatch_size
    """When --ubatch-size is auto, memory is always reserved for a chunk of this many tokens. A larger chunk
    borrows memory from the expert cache."""
    max_pause_seconds: Auto[Positive] = None
    """How long one chunk of a prompt may hold up the replies to other requests. With auto, this is the time
    that 4096 tokens of a prompt take."""
    cache_type_k: KvType = "f16"
    """The data type of the keys in the KV cache."""
    cache_type_v: KvType = "f16"
    """The data type of the values in the KV cache."""
    flash_attn: Switch = "auto"
    """Whether to use flash attention. The flag with no value means on."""
    swa_full: bool = False
    """Keep every token in sliding-window layers, so that any prefix of a conversation can be reused. This
    takes more memory."""

    mmproj: File | None = None
    """The projector file that lets the model read images. By default expertd uses the one in the model's
    repo or beside its file, if there is one."""
    no_mmproj: bool = False
    """Do not download or load a projector."""
    no_mmproj_offload: bool = False
    """Keep the projector in RAM, and encode images on the CPU."""
    image_min_tokens: AutoCount = None
    """Scale a small image up until it takes this many tokens. With auto, the projector's own limit
    applies."""
    image_max_tokens: AutoCount = None
    """Scale a large image down until it takes this many tokens. With auto, the projector's own limit
    applies."""
    image_hosts: Items[ImageHost] = ()
    """The hosts from which the server may fetch an image's URL, each written as HOST, *.DOMAIN or HOST:PORT.
    By default it fetches no URL."""

    embeddings: bool = False
    """Serve embeddings instead of text. You do not need this flag if the model's file shows that it is an
    embedding model."""
    reranking: bool = False
    """Serve /v1/rerank instead of text. This is the same as --pooling rank."""
    pooling: Auto[Literal["none", "mean", "cls", "last", "rank"]] = None
    """How the tokens of an input are combined into one vector. With auto, the model's file decides."""
    embd_normalize: Annotated[int, Field(ge=-1, le=2**31 - 1)] = 2
    """Divide each vector by this p-norm. The Euclidean norm is 2. With 0, vectors are scaled to the range of
    int16, and with -1 they are left as they are."""
    embd_token_ids: bool = False
    """Accept token ids in /v1/embeddings. Give this only if every client uses the model's own tokenizer."""

    rope_scaling: Literal["none", "linear", "yarn"] | None = None
    """How token positions are scaled to stretch the context."""
    rope_scale: Positive | None = None
    """Stretch the context by this factor. With YaRN, the trained context counts as that much longer too."""
    rope_freq_scale: Frequency = None
    """Scale RoPE's frequencies by this factor, which is the inverse of --rope-scale."""
    rope_freq_base: Frequency = None
    """The base frequency of RoPE."""
    yarn_orig_ctx: AutoCount = None
    """The size of the original context that YaRN stretches."""
    yarn_ext_factor: Factor = None
    """How much extrapolation YaRN mixes in. With 0, it only interpolates."""
    yarn_attn_factor: Factor = None
    """The factor by which YaRN scales attention. llama.cpp computes its own factor unless --yarn-ext-factor
    is 0."""
    yarn_beta_slow: Factor = None
    """YaRN's high correction dimension."""
    yarn_beta_fast: Factor = None
    """YaRN's low correction dimension."""

    spec_type: Items[SpecType] = ()
    """How tokens are drafted. With auto, which is the default, expertd drafts from n-grams and from the
    model's MTP head, which it looks for in the model's file, beside it and in its repo. With none, it does
    not draft."""
    spec_default: bool = False
    """This is the same as --spec-type ngram-mod."""
    spec_draft_model: str | None = None
    """The draft model, as a file or a repo. It is a small model with the same vocabulary, or a head such as
    MTP or EAGLE3."""
    spec_draft_ngl: Layers = None
    """How many layers of the draft model go on the GPU. With auto, all of them do."""
    spec_draft_n_max: Auto[Count] = None
    """The most tokens in one draft. With auto this is 3, or 31 for n-gram drafts on a model that is not
    hybrid."""
    spec_draft_n_min: Amount = 0
    """Drop a draft from a draft model or a head if it has fewer tokens than this."""
    spec_draft_p_min: Fraction = 0
    """A draft model or a head stops drafting at the first token whose probability is below this. Without
    --spec-fixed, it also stops where it is too unsure for the cost of checking."""
    spec_ngram_size_n: Auto[Annotated[int, Field(ge=1, le=1024)]] = None
    """How many tokens must match earlier text before an n-gram draft is made. With auto this is 12, or 24 for
    ngram-mod."""
    spec_fixed: bool = False
    """Always make the longest draft that is allowed. Without this flag, expertd measures which length is
    fastest."""

    grammar: str | None = None
    """A GBNF grammar for requests that bring no grammar, schema or tools of their own."""
    grammar_file: File | None = None
    """Read the grammar from this file."""
    no_cache_prompt: bool = False
    """Process each prompt from its start instead of reusing a cached prefix, unless the request sets
    cache_prompt."""
    prefill_assistant: bool = False
    """If a conversation ends with a message from the assistant, continue that message, as llama-server does
    by default."""
    spm_infill: bool = False
    """For infill, put the suffix before the prefix. Some models were trained that way."""
    seed: Seed = None
    """The random seed. With auto or -1, each reply gets a seed of its own."""
    n_predict: Annotated[Count | None, auto_when("-1")] = None
    """The most tokens in a reply, if the request sets no limit. With auto or -1, only the context limits
    it."""
    reasoning: Switch = "auto"
    """Whether the model thinks before it answers. With auto, the chat template decides."""
    reasoning_effort: Annotated[str | None, spelled(default=None)] = None
    """How hard the model thinks, such as low, medium or high. By default the chat template decides."""
    reasoning_budget: Annotated[Amount | None, auto_when("-1")] = None
    """The most tokens that the model may spend on thinking in one reply. With auto or -1, there is no
    limit."""
    reasoning_format: Auto[Literal["none", "deepseek"]] = None
    """Where a reply carries the model's thinking. With none it stays in the content, and with deepseek or
    auto it has a field of its own."""
    chat_template_kwargs: Annotated[
        dict[str, Any] | None,
        BeforeValidator(lambda text: json.loads(text) if isinstance(text, str) else text),
    ] = None
    """Variables for the chat template, as a JSON object."""
    chat_template: Template | None = None
    """Use this Jinja template instead of the model's own. You can also write chatml."""
    chat_template_file: File | None = None
    """Read the chat template from this file."""

    autotune: Annotated[Literal["off", "recommend", "apply"], spelled(false="off")] = "recommend"
    """Whether the server tunes the cache by itself. With recommend, it runs tuning jobs and reports what they
    find. With apply, it also tries each recommendation and keeps it if the trial confirms it."""
    autotune_interval: Positive = 3600
    """How long autotune waits between scheduled tuning jobs."""
    trial_seconds: Positive = TRIAL_SECONDS
    """The longest time that a tuning job may keep a setting on trial. After that, the job fails and the old
    setting comes back."""
    contention_limit: Fraction = EngineConfig.contention_limit
    """The CPU counts as contended while the engine waits for a core for more than this fraction of its time.
    The status page then says so, and tuning applies nothing that it measures then. Use 1 to tune a machine
    that is always busy."""
    routing_log_mib: Amount = 256
    """The most disk space that the routing log may take. Tuning reads this log. With 0, there is no log and
    no tuning."""

    hang_seconds: Positive = EngineConfig.hang_seconds
    """If one step takes longer than this, the engine counts as hung and is restarted."""
    shutdown_seconds: Annotated[float, Field(ge=0)] = 30
    """How long running requests may continue after the server gets SIGTERM."""
    sleep_idle_seconds: Annotated[Positive | None, auto_when("0", "-1")] = None
    """Free the GPU after this long without a request. The next request loads the model again. With auto, 0 or
    -1, the server never sleeps."""
    log_json: bool = False
    """Write the log as JSON, with one object on each line."""
    log_file: File | None = None
    """Append the log to this file as well."""
    log_prompts: bool = False
    """Log the messages or the prompt of each request."""
    verbose: bool = False
    """Log llama.cpp's own detailed messages too."""

    emulated_link_gibs: Positive | None = None
    """The speed of uploads to the emulated GPU, in GiB a second. The default is 8."""
    emulated_cpu_gibs: Positive | None = None
    """With the emulated GPU, slow the CPU down so that it computes this many GiB of experts a second."""
    emulated_vram_mib: Count | None = None
    """How much memory the emulated GPU has. The default is 4096."""

    @property
    def aliases(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(str.strip, (self.alias or "").split(",")))))

    @property
    def emulation(self) -> Emulation:
        return Emulation(self.emulated_link_gibs, self.emulated_cpu_gibs, self.emulated_vram_mib)
