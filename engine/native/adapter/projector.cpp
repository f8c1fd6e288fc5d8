// Compiled in place of mtmd.cpp, whose types no header has.

#include "projector.h"

#include "mtmd.cpp"

namespace expertd {

mtmd::context_ptr open_projector(const char * path, const llama_model * model, const mtmd_context_params & params, bool with_weights) {
    mtmd::context_ptr projector(new mtmd_context(path, model, params, !with_weights));
    if (!projector->ctx_v) {
        throw std::runtime_error("it has no vision encoder");
    }
    return projector;
}

void drop_weights(mtmd_context & projector) {
    for (auto * model : { projector.models.v.get(), projector.models.a.get(), projector.models.gen_a.get() }) {
        if (model) {
            model->buf.reset();
        }
    }
}

int image_max_tokens(const mtmd_context & projector) { return projector.ctx_v->model.image_max_tokens(); }

bool reserve_buffers(mtmd_context & projector, const mtmd_input_chunk & chunk) {
    mtmd_image_f32_batch batch = chunk.tokens_image->batch_f32.clone();
    if (chunk.tokens_image->pos == MTMD_POS_TYPE_CANVAS) { // its tiles are encoded one by one
        std::sort(batch.entries.begin(), batch.entries.end(), [](const auto & a, const auto & b) { return a.n_elements() > b.n_elements(); });
        batch.entries.resize(1);
    }
    for (mtmd_image_f32 & entry : batch.entries) {
        entry.set_size(entry.get_size(), /* is_placeholder = */ false, /* is_audio = */ false);
    }
    projector.ctx_v->warmup(batch);
    return ggml_backend_sched_get_buffer_size(projector.backends->sched.get(), projector.backends->backend) > 0;
}

std::map<ggml_backend_dev_t, size_t> held_bytes(const mtmd_context & projector) {
    std::map<ggml_backend_dev_t, size_t> bytes = projector.backends->get_mem_compute();
    for (const auto * model : { projector.models.v.get(), projector.models.a.get(), projector.models.gen_a.get() }) {
        if (model) {
            bytes[ggml_backend_get_device(projector.backends->backend)] += ggml_backend_buffer_get_size(model->buf.get());
        }
    }
    return bytes;
}

mtmd::input_chunks_ptr tokenize_image(const mtmd_context & projector, const mtmd_bitmap & image, uint32_t n_images, size_t n_tokens) {
    mtmd_tokenizer                   tokenizer(&projector, static_cast<const mtmd_input_part * const *>(nullptr), 0, false);
    std::vector<const mtmd_bitmap *> bitmaps{ &image };
    tokenizer.n_images_added = n_images;
    tokenizer.add_text(std::vector<llama_token>(n_tokens));
    if (tokenizer.add_media(bitmaps) != 0) {
        throw std::runtime_error("the projector takes no image of this size");
    }
    if (n_tokens > 0) {
        std::vector<llama_token> & first = tokenizer.cur.entries.front().tokens_text;
        first.erase(first.begin(), first.begin() + n_tokens);
    }
    return mtmd::input_chunks_ptr(new mtmd_input_chunks(std::move(tokenizer.cur)));
}

} // namespace expertd
