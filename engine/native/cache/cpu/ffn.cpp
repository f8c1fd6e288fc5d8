#include "ffn.h"

#include "../kernels/matmul.h"
#include "ggml-backend.h"

namespace expertd {
namespace {

bool is_host_weight(const ggml_tensor * tensor) {
    return tensor->buffer && ggml_backend_buffer_is_host(tensor->buffer) && ggml_is_contiguous(tensor) &&
           ggml_backend_buffer_get_usage(tensor->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

bool is_absent_or_plain(const ggml_tensor * small) { return !small || (is_host_weight(small) && small->type == GGML_TYPE_F32); }

// Returns the MUL_MAT_ID that `node` comes from, as llm_graph_context::build_moe_ffn builds one, or null.
const ggml_tensor * read_projection(const ggml_tensor * node, projection & found) {
    found = {};
    if (node->op == GGML_OP_VIEW) {
        found.first_row = node->view_offs / sizeof(float);
        node            = node->src[0];
    }
    if (node->op == GGML_OP_ADD_ID) {
        found.bias = node->src[1];
        node       = node->src[0];
    }
    if (node->op == GGML_OP_MUL && node->src[1]->op == GGML_OP_GET_ROWS && node->src[1]->src[0]->op == GGML_OP_REPEAT) {
        found.scale = node->src[1]->src[0]->src[0]->view_src;
        node        = node->src[0];
        if (!found.scale) {
            return nullptr;
        }
    }
    if (node->op != GGML_OP_MUL_MAT_ID) {
        return nullptr;
    }
    found.weights    = node->src[0];
    const bool takes = is_host_weight(found.weights) && matmul::takes(found.weights->type);
    return takes && is_absent_or_plain(found.scale) && is_absent_or_plain(found.bias) ? node : nullptr;
}

} // namespace

size_t expert_ffn::up_bytes() const {
    return n_neurons() * (ups[0].weights->nb[1] + (ups[1].weights ? ups[1].weights->nb[1] : 0));
}

double expert_ffn::flops_a_row() const { return 2.0 * n_neurons() * (n_inputs() * (ups[1].weights ? 2 : 1) + n_outputs()); }

std::optional<ffn_in_graph> read_ffn(const ggml_tensor * result) {
    ffn_in_graph found{};
    expert_ffn & ffn = found.ffn;

    ffn.rescales = result->op == GGML_OP_MUL && result->src[1]->op == GGML_OP_UNARY;
    const ggml_tensor * down = read_projection(ffn.rescales ? result->src[0] : result, ffn.down);
    if (!down || result->op == GGML_OP_VIEW) {
        return std::nullopt;
    }
    const ggml_tensor * neurons = down->src[1];
    if (ffn.rescales) {
        if (neurons->op != GGML_OP_DIV || neurons->src[1] != result->src[1] || ffn.down.bias) {
            return std::nullopt;
        }
        neurons = neurons->src[0];
    }
    found.ids = down->src[2];

    std::array<const ggml_tensor *, activation::n_inputs> products{};
    const auto between = activation::read(neurons, [&](const ggml_tensor * node) -> std::optional<int> {
        projection          up;
        const ggml_tensor * product = read_projection(node, up);
        if (!product || product->src[2] != found.ids || (found.input && product->src[1] != found.input)) {
            return std::nullopt;
        }
        found.input = product->src[1];
        for (int i = 0; i < activation::n_inputs; ++i) {
            if (!products[i] || products[i] == node) {
                products[i] = node;
                ffn.ups[i]  = up;
                return i;
            }
        }
        return std::nullopt;
    });
    if (!between || found.input->type != GGML_TYPE_F32) {
        return std::nullopt;
    }
    ffn.between = *between;
    return found;
}

} // namespace expertd
