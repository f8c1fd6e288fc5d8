#include "head.h"

#include "../cache/context/layers.h"
#include "../cache/context/runtime.h"
#include "llama-model.h"

#include <stdexcept>
#include <utility>

namespace expertd {
namespace {

// On a model with no data drafts never begin, so this foresees it: a head of one layer, with cells of its own, asks for them.
bool keeps_states(const llama_context & model) {
    const llama_context * head = model.runtime->head;
    return model.model.no_alloc() ? head && head->model.hparams.n_layer_nextn == 1 && !head->cparams.ctx_other && !is_cpu(model.model.dev_output())
                                  : model.cparams.embeddings_nextn_dev;
}

} // namespace

void join_head(llama_context & head, llama_context & model) {
    head.runtime->drafts_for = &model;
    model.runtime->head      = &head;
    if (model.model.no_alloc()) {
        return;
    }
    GGML_ASSERT(head.backend_buft == model.backend_buft);
    release_buffers(head);
    head.backend_ptrs      = model.backend_ptrs;
    head.backend_cpu       = model.backend_cpu;
    head.set_n_threads_fns = model.set_n_threads_fns;
    head.attach_threadpool(model.threadpool, model.threadpool_batch);
    head.set_n_threads(model.n_threads(), model.n_threads_batch());
    reserve_buffers(head, head.n_ubatch(), {});
}

// The model keeps both meanwhile: its disk tier looks at them.
head_turn::head_turn(llama_context & ctx) : ctx_(ctx) {
    if (const llama_context * model = ctx.runtime->drafts_for) {
        own_ = std::exchange(ctx.runtime, model->runtime);
        ctx.runtime->install(ctx.sched.get());
        ctx.moe_cache.reset(model->moe_cache.get());
    }
}

head_turn::~head_turn() {
    if (own_) {
        ctx_.runtime = std::move(own_);
        ctx_.moe_cache.release();
    }
}

bytes_by_type state_bytes(const llama_context & model, uint32_t n_chunk) {
    if (!keeps_states(model)) {
        return {};
    }
    return { { ggml_backend_dev_buffer_type(model.model.dev_output()), sizeof(float) * model.model.hparams.n_embd_out() * n_chunk } };
}

void reserve_states(llama_context & model, const stand_ins & types) {
    for (const auto & [type, bytes] : state_bytes(model, model.n_ubatch())) {
        model.ctx_h_nextn_dev.reset(ggml_init({ ggml_tensor_overhead(), nullptr, true }));
        ggml_tensor * states = ggml_new_tensor_2d(model.ctx_h_nextn_dev.get(), GGML_TYPE_F32, model.model.hparams.n_embd_out(), model.n_ubatch());
        model.buf_h_nextn_dev.reset(ggml_backend_alloc_ctx_tensors_from_buft(model.ctx_h_nextn_dev.get(), stand_in_for(types, type)));
        if (!model.buf_h_nextn_dev) {
            release_buffers(model);
            throw std::runtime_error("failed to allocate the hidden states for the head");
        }
        model.h_nextn_dev = states;
    }
}

} // namespace expertd
