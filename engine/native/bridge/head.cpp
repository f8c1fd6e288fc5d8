// An MTP head's context, for engine/worker/loading/draft_model.py.

#include "adapter/head.h"

#include "bridge/reply.h"
#include "llama-model.h"

using expertd::reply;

EXPERTD_API const char * expertd_head_join(llama_context * head, llama_context * model, const char * request) {
    return reply(request, [&](const common_json &) {
        expertd::join_head(*head, *model);
        return nullptr;
    });
}

// Whether Gemma 4's head can attend to the cells of the model's last two layers, and read its embeddings.
EXPERTD_API const char * expertd_head_fits_cells(const llama_model * head, const llama_model * model, const char * request) {
    return reply(request, [&](const common_json &) {
        const llama_hparams & ours = head->hparams, & theirs = model->hparams;
        bool fits = model->arch == LLM_ARCH_GEMMA4 && theirs.n_layer() >= 2 && head->vocab.n_tokens() == model->vocab.n_tokens();
        for (uint32_t layer = 0; fits && layer < ours.n_layer_all; ++layer) {
            const uint32_t source = theirs.n_layer() - 1 - ours.is_swa(layer);
            fits = ours.is_swa(layer) == theirs.is_swa(source) && ours.n_head_kv(layer) == theirs.n_head_kv(source) &&
                   ours.n_embd_head_k(layer) == theirs.n_embd_head_k(source) && ours.n_embd_head_v(layer) == theirs.n_embd_head_v(source);
        }
        return fits;
    });
}
