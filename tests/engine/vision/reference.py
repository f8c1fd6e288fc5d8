"""Prints the first log-probabilities after a prompt with images, by the calls that llama-mtmd-cli makes.

It takes a model, a projector, the most tokens of an image, a prompt with mtmd's marker, and
the images' files.
"""

import ctypes
import json
import os
import sys

import numpy as np

from expertd.engine.llama import bridge
from expertd.engine.llama.library import llama
from expertd.engine.system.paths import library_dir

os.environ["MTMD_CPP_LIB"] = str(library_dir())
import llama_cpp.mtmd_cpp as mtmd

model_path, projector_path, max_tokens, prompt, *files = map(os.fsencode, sys.argv[1:])
bridge.call("load_backends", folder=str(library_dir()))
model = llama.llama_model_load_from_file(model_path, llama.llama_model_default_params())
params = llama.llama_context_default_params()
params.n_ctx, params.n_threads, params.n_threads_batch = 2048, 1, 1
context = llama.llama_init_from_model(model, params)
params = mtmd.mtmd_context_params_default()
params.n_threads, params.warmup = 1, False
params.image_max_tokens = int(max_tokens)
projector = mtmd.mtmd_init_from_file(projector_path, model, params)

bitmaps = [mtmd.mtmd_helper_bitmap_init_from_file(projector, file, False) for file in files]
chunks, text = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_text(prompt, len(prompt), True, True)
array = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
assert mtmd.mtmd_tokenize(projector, chunks, ctypes.byref(text), array, len(bitmaps)) == 0
end = ctypes.byref(llama.llama_pos())
assert mtmd.mtmd_helper_eval_chunks(projector, context, chunks, 0, 0, 512, True, end) == 0

n_vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (n_vocab,))
logprobs = logits - np.logaddexp.reduce(logits)
print(json.dumps({"tokens": mtmd.mtmd_helper_get_n_tokens(chunks), "logprobs": logprobs.tolist()}))
