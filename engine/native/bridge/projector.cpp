// mtmd, for engine/vision/projector.py: from an image's pixels to entries of a batch.

#include "adapter/projector.h"

#include "bridge/reply.h"

#include <algorithm>
#include <stdexcept>

using namespace expertd;

namespace {

using llama_tokens = std::vector<llama_token>;

constexpr uint32_t huge_side = 8192; // pixels: more than any projector keeps

struct image {
    mtmd::input_chunks_ptr chunks;
    std::vector<float>     embeddings; // of the chunk that was encoded last

    const mtmd_input_chunk * chunk(const common_json & args) const { return mtmd_input_chunks_get(chunks.get(), args.at("piece").get<int>()); }
};

void log_as_llama(ggml_log_level level, const char * text, void *) {
    ggml_log_callback callback;
    void *            data;
    llama_log_get(&callback, &data);
    callback(level, text, data);
}

bool is_text(const mtmd_input_chunk * chunk) { return mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_TEXT; }

llama_tokens text_of(const mtmd_input_chunk * chunk) {
    size_t              length;
    const llama_token * tokens = mtmd_input_chunk_get_tokens_text(chunk, &length);
    return { tokens, tokens + length };
}

// Which shape gives the most tokens depends on how the projector rounds.
mtmd::input_chunk_ptr largest_chunk(const mtmd_context & projector) {
    mtmd::input_chunk_ptr largest;
    for (uint32_t height = huge_side; height >= huge_side / 8; height -= huge_side / 32) {
        const mtmd::bitmap blank(huge_side, height, nullptr);
        const auto         chunks = tokenize_image(projector, *blank.ptr, 0, 0);
        for (size_t i = 0; i < mtmd_input_chunks_size(chunks.get()); ++i) {
            const mtmd_input_chunk * chunk = mtmd_input_chunks_get(chunks.get(), i);
            if (is_text(chunk)) {
                const llama_tokens tokens = text_of(chunk);
                if (std::count(tokens.begin(), tokens.end(), LLAMA_TOKEN_NULL) > 0) {
                    throw std::runtime_error("the model lacks the tokens that frame its images");
                }
            } else if (!largest || mtmd_input_chunk_get_n_tokens(chunk) > mtmd_input_chunk_get_n_tokens(largest.get())) {
                largest.reset(mtmd_input_chunk_copy(chunk));
            }
        }
    }
    return largest;
}

} // namespace

// `device` is null for the CPU.
EXPERTD_API const char * expertd_projector_open(const llama_model * model, ggml_backend_dev_t device, const char * request) {
    return reply(request, [&](const common_json & args) {
        mtmd_log_set(log_as_llama, nullptr);
        mtmd_context_params params = mtmd_context_params_default();
        params.use_gpu             = device != nullptr;
        params.device              = device;
        params.print_timings       = false;
        params.warmup              = false;
        params.n_threads           = args.at("threads").get<int>();
        params.flash_attn_type     = llama_flash_attn_type(args.at("flash_attn").get<int>());
        params.image_min_tokens    = args.at("min_tokens").get<int>();
        params.image_max_tokens    = args.at("max_tokens").get<int>();
        auto projector = open_projector(args.at("path").get<std::string>().c_str(), model, params, args.at("with_weights").get<bool>());
        common_json opened{
            { "whole", mtmd_decode_use_non_causal(projector.get(), nullptr) },
            { "max_tokens", image_max_tokens(*projector) },
            { "largest", mtmd_input_chunk_get_n_tokens(largest_chunk(*projector).get()) },
        };
        opened["handle"] = address(projector.release());
        return opened;
    });
}

EXPERTD_API void expertd_projector_drop_weights(mtmd_context * projector) { drop_weights(*projector); }

EXPERTD_API void expertd_projector_close(mtmd_context * projector) { mtmd_free(projector); }

// Allocates the buffers for the largest image. Returns all that the projector then holds, on `device` and on the host.
EXPERTD_API const char * expertd_projector_reserve(mtmd_context * projector, ggml_backend_dev_t device, const char * request) {
    return reply(request, [&](const common_json &) {
        if (!reserve_buffers(*projector, *largest_chunk(*projector))) {
            throw std::runtime_error("failed to allocate its compute buffer");
        }
        std::vector<size_t> held(2);
        for (const auto & [place, bytes] : held_bytes(*projector)) {
            held[!device || place != device] += bytes;
        }
        return held;
    });
}

// With no `rgb` it can only be laid out. A piece is a list of text tokens, or counts embeddings and their positions.
EXPERTD_API const char * expertd_image_open(const mtmd_context * projector, const unsigned char * rgb, const char * request) {
    return reply(request, [&](const common_json & args) {
        const mtmd::bitmap bitmap(args.at("width").get<uint32_t>(), args.at("height").get<uint32_t>(), rgb);
        auto               chunks = tokenize_image(*projector, *bitmap.ptr, args.at("index").get<uint32_t>(), args.at("start").get<uint32_t>());
        common_json        pieces = common_json::array();
        for (size_t i = 0; i < mtmd_input_chunks_size(chunks.get()); ++i) {
            const mtmd_input_chunk * chunk = mtmd_input_chunks_get(chunks.get(), i);
            pieces.push_back(common_json{
                { "length", mtmd_input_chunk_get_n_tokens(chunk) },
                { "positions", mtmd_input_chunk_get_n_pos(chunk) },
                { "tokens", is_text(chunk) ? common_json(text_of(chunk)) : common_json(nullptr) },
            });
        }
        return common_json{ { "handle", address(new image{ std::move(chunks), {} }) }, { "pieces", pieces } };
    });
}

EXPERTD_API void expertd_image_close(image * self) { delete self; }

EXPERTD_API const char * expertd_image_encode(image * self, mtmd_context * projector, const llama_model * model, const char * request) {
    return reply(request, [&](const common_json & args) {
        if (mtmd_encode_chunk(projector, self->chunk(args)) != 0) {
            throw std::runtime_error("the projector failed");
        }
        const float * rows = mtmd_get_output_embd(projector);
        self->embeddings.assign(rows, rows + mtmd_input_chunk_get_n_tokens(self->chunk(args)) * llama_model_n_embd_inp(model));
        return nullptr;
    });
}

// Adds rows [first, end) of the encoded piece, which begins at `position`. Returns the last one's index in the batch.
EXPERTD_API const char * expertd_image_add(const image * self, llama_batch_ext * batch, const char * request) {
    return reply(request, [&](const common_json & args) {
        const mtmd_input_chunk * chunk    = self->chunk(args);
        const size_t             width    = self->embeddings.size() / mtmd_input_chunk_get_n_tokens(chunk);
        const int                sequence = args.at("sequence").get<int>(), position = args.at("position").get<int>();
        int                      index    = -1;
        for (size_t row = args.at("first").get<int>(), end = args.at("end").get<int>(); row < end; ++row) {
            const mtmd_decoder_pos at      = mtmd_image_tokens_get_decoder_pos(mtmd_input_chunk_get_tokens_image(chunk), position, row);
            const llama_pos        axes[4] = { llama_pos(at.t), llama_pos(at.y), llama_pos(at.x), llama_pos(at.z) };
            if ((index = llama_batch_ext_add_embd(batch, sequence, { &self->embeddings.at(row * width), 1, width })) < 0) {
                throw std::runtime_error("the batch is full");
            }
            llama_batch_ext_set_pos(batch, index, axes);
        }
        return index;
    });
}
