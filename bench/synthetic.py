"""GGUF models with seeded random weights: tiny ones for tests, and real shapes for benchmarks.

    python -m bench.synthetic SHAPE OUT.gguf

Every shape has the same tokenizer: one token per byte, whose id is the byte's value, then ChatML's
special tokens. Under greedy sampling a tiny model writes printable ASCII and never ends by itself.

With --routing, the routers replay a trace: token id 1024 + p picks the experts of its position p, and a reply
counts on from the prompt's last id.
"""

import argparse
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from bench.models import routed
from bench.models.architectures import add_metadata
from bench.models.shapes import SHAPES, Shape, Tensor, layer_of, tensors
from bench.models.weights import random_chunks, random_floats
from expertd.engine.protocol.errors import UserError

__all__ = [
    "CHATML",
    "END_OF_TEXT",
    "IM_END",
    "IM_START",
    "SHAPES",
    "Shape",
    "write_model",
    "write_mtp_head",
    "write_projector",
]

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
END_OF_TEXT, IM_START, IM_END = 256, 257, 258
TILE_TOKENS = ("\n\n", "<fake_token_around_image>", "<global-img>")

_VISION_WIDTH, _PATCH, _TILE = 64, 4, 64


def write_model(
    path: Path | str,
    shape: Shape | str,
    *,
    seed: int = 0,
    split: int = 1,
    chat_template: str | None = None,
    sparse: bool = False,
    extra_tokens: tuple[str, ...] = (),
    routing: Path | None = None,
) -> Path:
    """Write a model in `split` files and return the first.

    `chat_template` defaults to ChatML, and "" leaves it out. With `sparse` the weights are a hole in the
    file: they read as zeros and take no disk space. `routing` is a trace for the routers to replay.
    """
    shape = SHAPES[shape] if isinstance(shape, str) else shape
    shape = replace(shape, vocabulary=shape.vocabulary + len(extra_tokens))
    designed: dict[str, routed.Weight] = {}
    if routing:
        routes = routed.read_routes(routing, shape)
        shape = routed.with_room(shape, len(routes))
        designed = routed.design(shape, routes, seed)
    writer = gguf.GGUFWriter(path, shape.arch)
    add_metadata(writer, shape)
    _add_tokenizer(writer, shape.vocabulary, extra_tokens)
    writer.add_string(gguf.Keys.Tokenizer.CHAT_TEMPLATE, CHATML if chat_template is None else chat_template)

    every = [replace(t, type=designed[t.name].type) if t.name in designed else t for t in tensors(shape)]
    return _write(writer, Path(path), every, seed, sparse, split, designed)


def write_mtp_head(
    path: Path | str, shape: Shape | str, *, shared: bool = False, seed: int = 0, sparse: bool = False
) -> Path:
    """The MTP head of that model, as a file of its own. A `shared` one lacks the embeddings and the output.

    Under one seed its weights are those of the head that the shape has with `mtp_heads=1`.
    """
    model = SHAPES[shape] if isinstance(shape, str) else shape
    if model.arch == "gemma4":
        head, kept = _assistant(model)
    else:
        head = replace(model, mtp_heads=1, metadata=(*model.metadata, ("ple.layers", ())))
        outside = () if shared else ("token_embd.weight", "output.weight")
        kept = [
            t
            for t in tensors(head)
            if layer_of(t.name) >= head.layers or t.name in (*outside, "output_norm.weight")
        ]
    if not any("nextn" in tensor.name for tensor in kept):
        raise UserError(f"No MTP head can be generated for a {model.arch} model: leave out --head.")
    writer = gguf.GGUFWriter(path, head.arch)
    add_metadata(writer, head)
    _add_tokenizer(writer, head.vocabulary)
    return _write(writer, Path(path), kept, seed, sparse, 1, {})


def _assistant(model: Shape) -> tuple[Shape, list[Tensor]]:
    """Gemma 4's head, whose tensors llama.cpp cannot list. It reads the model's last two KV caches."""
    width = model.embedding
    narrow = replace(model, layers=2, embedding=width // 2, experts=0, experts_used=0)
    kept = [t for t in tensors(narrow) if not re.search(r"attn_[kv]|^output.weight", t.name)]
    for name, dims in {"pre": (width // 2, 2 * width), "post": (width, width // 2)}.items():
        kept.append(Tensor(f"nextn.{name}_projection.weight", dims, std=dims[1] ** -0.5))
    metadata = (("embedding_length_out", width),)
    return replace(narrow, arch="gemma4-assistant", layers=0, mtp_heads=2, metadata=metadata), kept


def _write(
    writer: gguf.GGUFWriter,
    path: Path,
    every: list[Tensor],
    seed: int,
    sparse: bool,
    split: int,
    designed: dict[str, routed.Weight],
) -> Path:
    shards = [every[len(every) * i // split : len(every) * (i + 1) // split] for i in range(split)]
    for shard in shards:
        if shard is not shards[0]:
            writer.tensors.append({})
        for tensor in shard:
            writer.add_tensor_info(tensor.name, tensor.dims, np.dtype(np.float32), tensor.nbytes, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    paths = writer.format_shard_names(path)
    for shard_path, shard in zip(paths, shards, strict=True):
        with shard_path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            for tensor in shard:
                file.seek(_aligned(file.tell()))
                if sparse:
                    file.seek(tensor.nbytes, os.SEEK_CUR)
                elif tensor.name in designed:
                    file.write(designed[tensor.name].data.tobytes())
                else:
                    file.writelines(chunk.data for chunk in random_chunks(tensor, seed))
            file.truncate(_aligned(file.tell()))
    return paths[0]


@contextmanager
def tiny_model(context: int = SHAPES["tiny"].context) -> Iterator[Path]:
    """In a folder of its own, which goes when the block ends."""
    with tempfile.TemporaryDirectory() as folder:
        yield write_model(Path(folder, "tiny.gguf"), replace(SHAPES["tiny"], context=context))


def write_projector(path: Path | str, shape: Shape | str, kind: str = "qwen2vl_merger") -> Path:
    """A projector for that model, of one layer, with a token for each 8 by 8 pixels.

    Qwen2-VL's kind keeps an image's shape, and its positions have several axes if the model's do. Gemma 3's
    gives 64 tokens that attend to each other. Idefics 3's cuts an image into tiles of 64 tokens, and needs
    a model with TILE_TOKENS.
    """
    shape = SHAPES[shape] if isinstance(shape, str) else shape
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_embedding_length(_VISION_WIDTH)
    writer.add_vision_feed_forward_length(4 * _VISION_WIDTH)
    writer.add_vision_projection_dim(shape.embedding)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(1)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_size(_TILE)
    writer.add_vision_preproc_image_size(2 * _TILE)
    writer.add_vision_patch_size(_PATCH)
    writer.add_vision_projector_scale_factor(2)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    for name, dims in _projector_tensors(kind, shape.embedding).items():
        is_scale = len(dims) == 1 and name.endswith("weight")
        tensor = Tensor(
            name, dims, std=0.0 if is_scale else math.prod(dims[1:] or dims) ** -0.5, mean=is_scale
        )
        writer.add_tensor(name, random_floats(tensor, seed=0))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _projector_tensors(kind: str, embedding: int) -> dict[str, tuple[int, ...]]:
    width, merged, patch = _VISION_WIDTH, 4 * _VISION_WIDTH, (_VISION_WIDTH, 3, _PATCH, _PATCH)
    layer: dict[str, tuple[int, ...]] = {f"attn_{part}": (width, width) for part in ("q", "k", "v", "out")}
    layer |= {"ffn_up": (merged, width), "ffn_down": (width, merged), "ln1": (width,), "ln2": (width,)}
    found: dict[str, tuple[int, ...]] = {"v.patch_embd.weight": patch}
    for name, dims in layer.items():
        found |= {f"v.blk.0.{name}.weight": dims, f"v.blk.0.{name}.bias": dims[:1]}
    if kind == "qwen2vl_merger":
        first = {"mm.0.weight": (merged, merged), "mm.0.bias": (merged,)}
        second = {"mm.2.weight": (embedding, merged), "mm.2.bias": (embedding,)}
        return found | first | second | {"v.patch_embd.weight.1": patch}
    found["v.position_embd.weight"] = ((_TILE // _PATCH) ** 2, width)
    if kind == "gemma3":
        return found | {"mm.soft_emb_norm.weight": (width,), "mm.input_projection.weight": (width, embedding)}
    return found | {"mm.model.fc.weight": (embedding, merged)}


def _aligned(offset: int) -> int:
    return gguf.GGUFWriter.ggml_pad(offset, gguf.GGUF_DEFAULT_ALIGNMENT)


def _add_tokenizer(writer: gguf.GGUFWriter, size: int, extra: tuple[str, ...] = ()) -> None:
    # Byte-level BPE spells a byte as itself where it is visible, and as U+0100 onwards where it is not.
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    tokens = [chr(0x100 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    tokens += ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    # llama.cpp insists on a merge. Joining two NULs leaves ordinary text at one token per byte.
    nul, space = tokens[0], tokens[0x20]
    tokens.append(nul + nul)
    tokens += [f"{space}w{index}" for index in range(len(tokens), size - len(extra))]
    types = [gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.USER_DEFINED] * len(extra)
    tokens += extra
    types[END_OF_TEXT : IM_END + 1] = [gguf.TokenType.CONTROL] * 3

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([f"{nul} {nul}"])
    writer.add_bos_token_id(END_OF_TEXT)
    writer.add_eos_token_id(IM_END)
    writer.add_add_bos_token(False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a GGUF model with seeded random weights.")
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--layers", type=int, help="keep only this many layers, and their share of a lookup table"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--split", type=int, default=1, help="number of files")
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--sparse", action="store_true", help="leave the weights as a hole in the file")
    weights.add_argument(
        "--routing", type=Path, metavar="TRACE", help="replay this MCT1 trace or routing log"
    )
    parser.add_argument("--mmproj", type=Path, help="write a projector for it too, to this file")
    parser.add_argument("--head", type=Path, help="write its MTP head to this file, and not into the model")
    args = parser.parse_args()
    whole = SHAPES[args.shape]
    layers = args.layers or whole.layers
    shape = replace(whole, layers=layers, lookup_rows=whole.lookup_rows * layers // whole.layers)
    options = {name: getattr(args, name) for name in ("seed", "split", "sparse", "routing")}
    try:
        if args.head:
            shape = replace(shape, mtp_heads=0)
            print(write_mtp_head(args.head, shape, seed=args.seed, sparse=args.sparse))
        print(write_model(args.out, shape, **options))
    except UserError as error:
        sys.exit(str(error))
    if args.mmproj:
        print(write_projector(args.mmproj, shape))


if __name__ == "__main__":
    main()
