#include "dispatch.h"

#include "../context/switches.h"
#include "../uploads/gate.h"
#include "llama-cparams.h"
#include "llama-graph.h"
#include "llama-model.h"

#include <algorithm>

namespace expertd {
namespace {

// Null for a node that does not begin a lookup.
lookup_site * site_of(const ggml_tensor * node) {
    const bool reads_routes = node->op == GGML_OP_CONT && node->src[0]->flags & caller_copies;
    return reads_routes ? static_cast<lookup_site *>(node->src[0]->extra) : nullptr;
}

bool computes_from_banks(const llm_graph_context & g, ggml_backend_t backend, const llama_moe_cache & cache,
                         const llama_moe_cache_layer & layer, ggml_tensor * ids) {
    for (const ggml_tensor * weights : { layer.up_exps, layer.gate_exps, layer.down_exps, layer.gate_up_exps }) {
        if (!weights) {
            continue;
        }
        ggml_tensor * bank  = cache.get_experts(weights);
        ggml_tensor * input = ggml_new_tensor_3d(g.ctx0, GGML_TYPE_F32, weights->ne[0], weights == layer.down_exps ? ids->ne[0] : 1, ids->ne[1]);
        if (!bank || !ggml_backend_supports_op(backend, ggml_mul_mat_id(g.ctx0, bank, input, ids))) {
            return false;
        }
    }
    return true;
}

// Otherwise the scheduler would move these steps to the CPU.
bool merges(const llm_graph_context & g, ggml_backend_t backend) {
    ggml_tensor * row = ggml_new_tensor_1d(g.ctx0, GGML_TYPE_F32, 1), * pick = ggml_new_tensor_1d(g.ctx0, GGML_TYPE_I32, 1);
    return ggml_backend_supports_op(backend, ggml_concat(g.ctx0, pick, pick, 0)) && ggml_backend_supports_op(backend, ggml_concat(g.ctx0, row, row, 1));
}

// The same bytes, so that numbers of two types cross the link in one copy.
ggml_tensor * retyped(ggml_tensor * view, ggml_type type) {
    view->type = type;
    return view;
}

// Those that `result` comes from, the last first. They have not joined the graph yet, so their sources may change.
std::vector<ggml_tensor *> products_of(ggml_tensor * result, const ggml_tensor * input, const ggml_tensor * slots) {
    std::vector<ggml_tensor *> nodes{ result }, products;
    for (size_t i = 0; i < nodes.size(); ++i) {
        if (nodes[i]->op == GGML_OP_MUL_MAT_ID && nodes[i]->src[2] == slots) {
            products.push_back(nodes[i]);
        }
        for (ggml_tensor * source : nodes[i]->src) {
            if (source && source != input && source->type == GGML_TYPE_F32 && std::find(nodes.begin(), nodes.end(), source) == nodes.end()) {
                nodes.push_back(source);
            }
        }
    }
    return products;
}

void run_on(const llm_graph_context & g, ggml_tensor * node, ggml_backend_t backend) {
    if (ggml_backend_supports_op(backend, node)) {
        ggml_backend_sched_set_tensor_backend(g.sched, node, backend);
    }
}

// An upload need not wait for the work before it: on AMD's Vulkan it has a queue of its own. So the CPU's rows go to a
// leaf, whose memory no earlier node has, as it might a scheduler's copy. A device's layers share one, since each
// lookup waits for the layer before.
ggml_tensor * target_for_cpu_rows(const llm_graph_context & g, ggml_backend_t device, int64_t width, int64_t n_rows) {
    for (int i = ggml_graph_n_nodes(g.gf); i-- > 0;) {
        const lookup_site * earlier = site_of(ggml_graph_node(g.gf, i));
        ggml_tensor *       target  = earlier ? earlier->cpu_result : nullptr;
        if (target && target->ne[0] == width && target->ne[1] == n_rows && ggml_backend_sched_get_tensor_backend(g.sched, target) == device) {
            return target;
        }
    }
    ggml_tensor * target = ggml_set_name(ggml_new_tensor_2d(g.ctx0, GGML_TYPE_F32, width, n_rows), "moe_cache.cpu_result");
    ggml_backend_sched_set_tensor_backend(g.sched, target, device);
    return target;
}

} // namespace

// With no CPU part for decoding, 32 tokens are the largest batch that the cache admits from.
bool dispatcher::splits(int32_t layer, int64_t n_tokens) const {
    const cache_layout & layout = policy_.layout();
    return n_tokens >= max_cached_batch + !policy_.settings().has_cpu_part() && layout.offloads(n_tokens) &&
           n_tokens < pipeline_from(policy_.slots(layer).size(), layout.n_used) && can_split(policy_, layer) &&
           enabled("split-batches");
}

// CUDA sizes its tiles by the rows for each slot that a product can see, and those of 8 rows are slow. With more than that
// for each expert, larger tiles are worth copying the hits together, sooner if they are few.
bool dispatcher::gathers(int32_t layer, int64_t n_rows) const {
    const group_layout & group  = policy_.layout().groups[policy_.group_of(layer)];
    const double         cached = double(policy_.n_slots(policy_.group_of(layer))) / (group.layers.size() * group.n_expert);
    return n_rows > (8 + 16 * cached) * group.n_expert;
}

// Makes it a host weight, to the scheduler, which so starts a split where a device reads it. Its data is never read:
// the copy callback does the work.
ggml_tensor * dispatcher::placeholder(ggml_tensor * tensor, lookup_site * site) const {
    tensor->buffer = placeholders_.get();
    tensor->data   = ggml_backend_buffer_get_base(placeholders_.get());
    tensor->extra  = site;
    tensor->flags |= caller_copies;
    return tensor;
}

llama_moe_cache_lookup dispatcher::build_lookup(const llm_graph_context & g, const llama_moe_cache & cache,
                                                const llama_moe_cache_layer & experts, int32_t layer, ggml_tensor * ids) {
    const int32_t  n_used = ids->ne[0], n_tokens = ids->ne[1], n_rows = n_used * n_tokens;
    ggml_backend_t device = banks_of(layer).backend();

    // The CPU's job takes one input for each token, and knows no LoRAs or rotated experts.
    const bool cpu_can  = !(experts.weight_before_ffn && n_used > 1) && g.loras->empty() && !(g.hdmd && !g.hdmd->rot.empty()) && merges(g, device);
    const bool is_split = cpu_can && g.cparams.op_offload && splits(layer, n_tokens);
    const bool shares   = cpu_can && policy_.settings().has_cpu_part() && !policy_.layout().offloads(n_tokens);
    if (!(is_split || policy_.serves(layer, n_tokens, n_used)) || n_rows > max_rows_ ||
        !computes_from_banks(g, device, cache, experts, ids)) {
        return {};
    }

    lookup_site site{};
    site.owner      = this;
    site.layer      = layer;
    site.n_tokens   = n_tokens;
    site.n_used     = n_used;
    site.n_cpu_rows = is_split ? max_cpu_rows(policy_.slots(layer).size(), n_rows) : shares ? n_rows : 0;
    site.is_split   = is_split;
    site.gathers    = is_split && gathers(layer, n_rows);
    site.is_last    = true;

    ggml_tensor * routes = ggml_new_tensor_1d(g.ctx0, GGML_TYPE_I32, site.n_cpu_rows ? site.picks_at() + n_rows : n_rows);
    ggml_format_name(routes, "moe_cache.routes-%d", experts.il);
    site.routes = ggml_cont(g.ctx0, routes);
    if (!ggml_backend_supports_op(device, site.routes)) {
        return {};
    }
    placeholder(routes, new (ggml_new_buffer(g.ctx0, sizeof(site))) lookup_site(site));

    for (int i = 0; i < ggml_graph_n_nodes(g.gf); ++i) {
        if (lookup_site * earlier = site_of(ggml_graph_node(g.gf, i))) {
            earlier->is_last = false;
            earlier->more_passes |= earlier->layer == layer;
        }
    }

    run_on(g, site.routes, device);
    g.cb(site.routes, "ffn_moe_routes", experts.il);
    return { experts.il, ggml_view_2d(g.ctx0, site.routes, n_used, n_tokens, n_used * sizeof(int32_t), 0), nullptr };
}

ggml_tensor * dispatcher::build_experts(const llm_graph_context & g, const llama_moe_cache_lookup & lookup, ggml_tensor * input,
                                        ggml_tensor * ids, llama_moe_cache_build_experts_t build, void * user_data) {
    lookup_site &  site   = *site_of(lookup.slots->view_src);
    ggml_context * ctx    = g.ctx0;
    ggml_backend_t device = banks_of(site.layer).backend();

    // These nodes never join the graph: they only tell the job what to compute.
    if (const auto on_host = site.n_cpu_rows ? read_ffn(build(input, ids, ids, false, user_data)) : std::nullopt; on_host && on_host->input == input) {
        site.ffn = on_host->ffn;
    }
    site.fetched = ggml_is_contiguous(ids) && site.ffn ? ids : ggml_cont(ctx, ids);
    if (site.ffn) {
        site.fetched = ggml_concat(ctx, ggml_reshape_1d(ctx, site.fetched, site.n_rows()), retyped(ggml_view_1d(ctx, input, ggml_nelements(input), 0), GGML_TYPE_I32), 0);
    }
    // The empty node computes nothing. It keeps what is fetched in memory until the callback has read it.
    ggml_tensor * keep = ggml_get_rows(ctx, site.routes, ggml_view_1d(ctx, site.fetched, 0, 0));
    ggml_backend_sched_set_tensor_backend(g.sched, site.fetched, device);
    run_on(g, keep, device);
    ggml_build_forward_expand(g.gf, site.fetched);
    ggml_build_forward_expand(g.gf, keep);

    ggml_tensor *                    result   = build(input, ids, lookup.slots, true, user_data);
    const std::vector<ggml_tensor *> products = products_of(result, input, lookup.slots);
    site.down                                 = products.at(0);
    for (size_t i = 0; site.gathers && i < products.size(); ++i) {
        ggml_tensor *& slots = products[i]->src[0];
        slots                = new (ggml_new_buffer(ctx, sizeof(ggml_tensor))) ggml_tensor(*slots);
        slots->ne[2]         = policy_.slots(site.layer).size();
        slots->nb[3]         = slots->ne[2] * slots->nb[2];
    }
    if (!site.ffn) {
        return result;
    }
    ggml_build_forward_expand(g.gf, result);
    ggml_tensor * merged = build_merge(g, site, result);
    g.cb(merged, "ffn_moe_down_merged", lookup.il);
    return merged;
}

ggml_tensor * dispatcher::build_merge(const llm_graph_context & g, lookup_site & site, ggml_tensor * result) {
    ggml_context * ctx    = g.ctx0;
    ggml_backend_t device = banks_of(site.layer).backend();
    site.cpu_result       = target_for_cpu_rows(g, device, result->ne[0], site.n_cpu_rows);
    site.merge_mark       = placeholder(ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 1), &site);
    ggml_format_name(site.merge_mark, "moe_cache.merge-%d", site.layer);

    // This empty node only starts the split that reads the CPU's rows.
    ggml_tensor * start = ggml_get_rows(ctx, site.merge_mark, ggml_view_1d(ctx, site.routes, 0, 0));
    run_on(g, start, device);
    ggml_build_forward_expand(g.gf, start);

    ggml_tensor * joined = ggml_concat(ctx, ggml_reshape_2d(ctx, result, result->ne[0], site.n_rows()), site.cpu_result, 1);
    ggml_tensor * picked = ggml_get_rows(ctx, joined, ggml_view_1d(ctx, site.routes, site.n_rows(), site.picks_at() * sizeof(int32_t)));
    run_on(g, joined, device);
    run_on(g, picked, device);
    ggml_build_forward_expand(g.gf, picked);
    return ggml_reshape(ctx, picked, result);
}

} // namespace expertd
