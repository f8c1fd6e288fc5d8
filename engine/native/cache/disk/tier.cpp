#include "tier.h"

#include "../../adapter/context.h"
#include "../context/layers.h"
#include "../context/meter.h"
#include "ggml-impl.h"
#include "llama-model.h"
#include "llama-moe-cache.h"

#include <algorithm>
#include <utility>

namespace expertd {
namespace {

constexpr double  read_ahead_from = 2.0 / 3;   // of a layer's experts: a batch that chose so many will again
constexpr size_t  upload_backlog  = 256 << 20; // bytes that may still be on their way to a device
constexpr int64_t sample_experts  = 4;

} // namespace

disk_tier::disk_tier(meter & counted_by) :
    meter_(counted_by),
    ram_([this](const piece & each) { return is_on_card(each.layer, each.expert); }) {}

std::map<size_t, size_t> disk_tier::open(const llama_context & ctx, const std::vector<file_range> & mappings) {
    std::map<size_t, size_t>         counts;
    const std::vector<llama_layer> & all = ctx.get_model().layers;
    for (int32_t index = 0; index < int32_t(all.size()); ++index) {
        layer added{ index, {} };
        for (const ggml_tensor * weights : experts_of(all[index])) {
            char *     data = static_cast<char *>(weights->data);
            const auto in   = std::find_if(mappings.begin(), mappings.end(), [&](const file_range & each) { return size_t(data - each.address) < each.size; });
            if (in == mappings.end() || !ggml_backend_buffer_is_host(weights->buffer) || bindings_.count(weights)) {
                continue;
            }
            const size_t offset = in->offset + (data - in->address), each = weights->nb[2];
            file_range{ data, ggml_nbytes(weights), in->file, offset }.map_file(); // so that the parts which return to it merge again
            bindings_[weights]          = { layers_.size(), added.matrices.size() };
            std::vector<piece> & pieces = added.matrices.emplace_back(weights->ne[2]);
            counts[each] += pieces.size();
            for (int32_t expert = 0; expert < weights->ne[2]; ++expert) {
                pieces[expert].bytes  = { data + expert * each, each, in->file, offset + expert * each };
                pieces[expert].layer  = index;
                pieces[expert].expert = expert;
            }
        }
        if (!added.matrices.empty()) {
            layers_.push_back(std::move(added));
        }
    }
    ctx_ = &ctx;
    return counts;
}

size_t disk_tier::held_bytes() {
    const std::lock_guard lock(mutex_);
    return ram_.held_bytes();
}

void disk_tier::set_room(size_t bytes) {
    const std::lock_guard lock(mutex_);
    ram_.set_room(bytes);
    count_ram();
}

void disk_tier::look_up(int32_t layer, const int32_t * ids, int64_t n_tokens, int64_t n_used) {
    if (const ggml_tensor * weights = is_on() ? experts_of(ctx_->get_model().layers[layer]).front() : nullptr; bindings_.count(weights)) {
        const std::lock_guard lock(mutex_);
        mark(weights, ids, n_tokens, n_used, n_used * sizeof(int32_t));
        enter(bindings_.at(weights), true);
        for (std::vector<piece> & matrix : layers_[current_].matrices) {
            await_chosen(matrix);
        }
    }
}

void disk_tier::copying(const ggml_tensor * weights, const ggml_tensor * ids, const void * host_ids) {
    if (is_on() && bindings_.count(weights)) {
        const std::lock_guard lock(mutex_);
        mark(weights, host_ids, ids->ne[1], ids->ne[0], ids->nb[1]);
        enter(bindings_.at(weights), true);
        await_chosen(layers_[current_].matrices[bindings_.at(weights).matrix]);
    }
}

void disk_tier::read(const ggml_tensor * weights, size_t offset, size_t size) {
    if (!is_on() || !bindings_.count(weights)) {
        return;
    }
    const std::lock_guard lock(mutex_);
    const binding &       bound = bindings_.at(weights);
    if (bound.layer != current_ && bound.layer != current_ + 1) { // the cache is being filled again
        ram_.release_down_to(std::min(upload_backlog, ram_.room() / 2));
    }
    // A copy may end a little way into an expert that it does not use.
    piece * const pieces = layers_[bound.layer].matrices[bound.matrix].data();
    piece * const first = pieces + offset / weights->nb[2], * const end = pieces + (offset + size) / weights->nb[2];
    const int64_t start = now_ns();
    is_prompt_          = true;
    std::for_each(first, end, [&](piece & each) { acquire(each); });
    std::for_each(first, end, [&](piece & each) { ram_.await(each); });
    count_wait(start);
}

int64_t disk_tier::read_sample(const expert_ffn & ffn) {
    const int64_t count = is_on() ? std::min(sample_experts, ffn.n_experts()) : ffn.n_experts();
    for (const ggml_tensor * weights : { ffn.ups[0].weights, ffn.ups[1].weights, ffn.down.weights }) {
        if (weights) {
            read(weights, 0, count * weights->nb[2]);
        }
    }
    return count;
}

// Each product waits only for its own matrices, so the later ones are read while it runs.
ggml_status disk_tier::compute(ggml_cgraph * split, const compute_fn & run) {
    if (!is_on()) {
        return run(split);
    }
    ggml_cgraph part = *split;
    part.uid         = 0; // or a backend would take it for the whole
    const ggml_tensor * last_ids = nullptr;
    for (ggml_tensor ** at = split->nodes; at < split->nodes + split->n_nodes; ++at) {
        const ggml_tensor * node = *at, * ids = node->src[2];
        if (node->op != GGML_OP_MUL_MAT_ID || ggml_is_empty(node) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE) || !bindings_.count(node->src[0])) {
            continue;
        }
        if (ids->op != GGML_OP_NONE) { // else an earlier split has chosen, and this one stays whole, as a job needs it
            part.n_nodes = at - part.nodes;
            if (const ggml_status status = run(&part); status != GGML_STATUS_SUCCESS) {
                return status;
            }
            part.nodes = at;
        }
        const std::lock_guard lock(mutex_);
        const binding &       bound = bindings_.at(node->src[0]);
        if (std::exchange(last_ids, ids) != ids) {
            mark(node->src[0], ids->data, ids->ne[1], ids->ne[0], ids->nb[1]);
            enter(bound, false);
        }
        await_chosen(layers_[bound.layer].matrices[bound.matrix]);
    }
    part.n_nodes = split->nodes + split->n_nodes - part.nodes;
    return run(&part);
}

bool disk_tier::is_on_card(int32_t layer, int32_t expert) const {
    const cache_policy * policy = cache_of(*ctx_) ? cache_of(*ctx_)->policy() : nullptr;
    return policy && policy->group_of(layer) >= 0 && policy->holds(layer, expert);
}

void disk_tier::mark(const ggml_tensor * weights, const void * ids, int64_t n_tokens, int64_t n_used, size_t stride) {
    is_prompt_ = n_tokens > max_cached_batch;
    chosen_.assign(weights->ne[2], false);
    for (int64_t token = 0; token < n_tokens; ++token) {
        const auto * row = reinterpret_cast<const int32_t *>(static_cast<const char *>(ids) + token * stride);
        std::for_each(row, row + n_used, [&](size_t id) {
            if (id < chosen_.size()) { // -1 stands for none
                chosen_[id] = true;
            }
        });
    }
}

// Starts to read the chosen experts, `first`'s matrix before the others. A prompt leaves no trace of its uses.
void disk_tier::enter(const binding & first, bool has_card) {
    layer & entered = layers_[current_ = first.layer];
    ram_.release_all_but(is_prompt_ ? entered.index : -1);
    clock_ += !is_prompt_;
    for (size_t i = 0; i < entered.matrices.size(); ++i) {
        for (piece & each : entered.matrices[(first.matrix + i) % entered.matrices.size()]) {
            if (!chosen_[each.expert]) {
                continue;
            }
            const bool is_hit = has_card && is_on_card(each.layer, each.expert);
            if (!is_prompt_) {
                each.last_use  = clock_;
                each.card_hits = is_hit ? each.card_hits + 1 : 0;
                ram_.rank_again(each);
            }
            if (!is_hit) {
                acquire(each);
            }
        }
    }
    // The model's last layer computes only the tokens that have logits.
    const bool has_next = current_ + 1 < layers_.size() && layers_[current_ + 1].index + 1 < int32_t(ctx_->get_model().hparams.n_layer());
    if (is_prompt_ && has_next && std::count(chosen_.begin(), chosen_.end(), true) >= read_ahead_from * chosen_.size()) {
        read_ahead(layers_[current_ + 1], has_card);
    }
}

void disk_tier::read_ahead(layer & next, bool has_card) {
    for (std::vector<piece> & matrix : next.matrices) {
        for (piece & each : matrix) {
            if (!has_card || !is_on_card(each.layer, each.expert)) {
                acquire(each);
            }
        }
    }
}

void disk_tier::acquire(piece & wanted) {
    totals & counts = meter_.counts();
    (is_prompt_ ? counts.disk_prefill_bytes : counts.disk_decode_bytes) += ram_.acquire(wanted);
    count_ram();
}

void disk_tier::count_ram() {
    meter_.counts().ram_held_bytes = ram_.held_bytes();
    meter_.counts().ram_room_bytes = ram_.room();
}

void disk_tier::await_chosen(std::vector<piece> & matrix) {
    const int64_t start = now_ns();
    for (piece & each : matrix) {
        if (chosen_[each.expert]) {
            ram_.await(each);
        }
    }
    count_wait(start);
}

void disk_tier::count_wait(int64_t since_ns) {
    totals & counts = meter_.counts();
    (is_prompt_ ? counts.disk_prefill_wait_ns : counts.disk_decode_wait_ns) += now_ns() - since_ns;
}

} // namespace expertd
