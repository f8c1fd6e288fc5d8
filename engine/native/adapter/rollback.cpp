#include "rollback.h"

#include "../counter_fields.h"
#include "ggml-cpp.h"
#include "llama-batch.h"
#include "llama-context.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"

#include <algorithm>
#include <utility>

namespace expertd {
namespace {

// Null unless it rolls back.
llama_memory_recurrent * states_of(const llama_context & ctx) {
    llama_memory_recurrent * states = nullptr;
    if (const auto * hybrid = dynamic_cast<llama_memory_hybrid *>(ctx.memory.get())) {
        states = hybrid->get_mem_recr();
    } else if (const auto * windowed = dynamic_cast<llama_memory_hybrid_iswa *>(ctx.memory.get())) {
        states = windowed->get_mem_recr();
    } else {
        states = dynamic_cast<llama_memory_recurrent *>(ctx.memory.get());
    }
    return states && states->n_rs_seq > 0 ? states : nullptr;
}

bool has_rows_for(const llama_memory_recurrent & states, const llama_ubatch & batch) {
    const uint32_t length = batch.n_seq_tokens - 1;
    return length > 0 && length <= states.n_rs_seq && batch.n_seqs * length <= count_copy_rows(states.n_rs_seq, states.size);
}

void copy_row(llama_context & ctx, llama_memory_recurrent & states, uint32_t from, uint32_t to) {
    ggml_backend_sched_synchronize(ctx.sched.get());
    for (const auto * tensors : { &states.r_l, &states.s_l, &states.p_l }) {
        for (ggml_tensor * tensor : *tensors) {
            if (!tensor || ggml_is_empty(tensor)) {
                continue;
            }
            const ggml_context_ptr views(ggml_init({ 2 * ggml_tensor_overhead(), nullptr, true }));
            const auto             row = [&](uint32_t index) {
                ggml_tensor * view = ggml_view_1d(views.get(), tensor, tensor->ne[0], index * tensor->nb[1]);
                ggml_backend_view_init(view);
                return view;
            };
            ggml_backend_tensor_copy(row(from), row(to));
        }
    }
}

// A rollback waits for its sequence's next batch, which reads the copy. This does it now.
void finish_rollback(llama_context & ctx, llama_memory_recurrent & states, llama_seq_id sequence) {
    const int32_t slot = states.cells[sequence].tail;
    if (const uint32_t offset = std::exchange(states.rs_idx[sequence], 0); offset > 0 && slot >= 0) {
        copy_row(ctx, states, slot + offset, slot);
    }
}

// It uses the first of the copies' rows.
void swap_slots(llama_context & ctx, llama_memory_recurrent & states, int32_t slot, int32_t other) {
    if (states.cells[other].is_empty()) {
        copy_row(ctx, states, slot, other);
    } else {
        copy_row(ctx, states, other, states.size);
        copy_row(ctx, states, slot, other);
        copy_row(ctx, states, states.size, slot);
    }
    std::swap(states.cells[slot].pos, states.cells[other].pos);
    std::swap(states.cells[slot].seq_id, states.cells[other].seq_id);
    for (const int32_t each : { slot, other }) {
        states.cells[each].src = states.cells[each].is_empty() ? -1 : each;
        for (const llama_seq_id sequence : states.cells[each].seq_id) {
            states.cells[sequence].tail = each;
        }
    }
}

} // namespace

uint32_t most_drafted(const llama_context & ctx) {
    const llama_memory_recurrent * states = states_of(ctx);
    return states ? count_copy_rows(states->n_rs_seq, states->size) : max_cached_batch;
}

uint32_t count_copy_rows(uint32_t longest_draft, uint32_t n_slots) {
    return longest_draft > 0 ? std::max<uint32_t>(longest_draft, std::min<uint32_t>(n_slots, max_cached_batch / 2)) : 0;
}

void make_room_for_copies(llama_context & ctx, const llama_ubatch & batch) {
    llama_memory_recurrent * states = states_of(ctx);
    if (!states || !has_rows_for(*states, batch)) {
        return;
    }
    const std::vector<llama_seq_id> running(batch.seq_id_unq, batch.seq_id_unq + batch.n_seqs_unq);
    const auto    slot_of = [&](llama_seq_id sequence) { return states->cells[sequence].tail; };
    const int32_t first   = states->size - batch.n_seqs;
    // Only a short prompt has a sequence with no slot of its own, and it needs no copies.
    const bool moves = std::all_of(running.begin(), running.end(), [&](auto each) { return slot_of(each) >= 0 && states->cells[slot_of(each)].seq_id.size() == 1; }) &&
                       std::any_of(running.begin(), running.end(), [&](auto each) { return slot_of(each) < first; });
    for (llama_seq_id sequence = 0; sequence < llama_seq_id(states->rs_idx.size()); ++sequence) {
        if (moves || std::find(running.begin(), running.end(), sequence) == running.end()) {
            finish_rollback(ctx, *states, sequence);
        }
    }
    for (int32_t slot = first; moves && slot < int32_t(states->size); ++slot) {
        if (std::none_of(running.begin(), running.end(), [&](auto each) { return slot_of(each) == slot; })) {
            swap_slots(ctx, *states, slot_of(*std::find_if(running.begin(), running.end(), [&](auto each) { return slot_of(each) < first; })), slot);
        }
    }
}

uint32_t count_copies(const llama_memory_recurrent & states, const llama_ubatch & batch, uint32_t first) {
    return has_rows_for(states, batch) && first + batch.n_seqs == states.size ? batch.n_seq_tokens - 1 : 0;
}

uint32_t copy_offset(const llama_memory_recurrent & states, uint32_t n_tokens) {
    return n_tokens * std::count_if(states.cells.begin(), states.cells.end(), [](const auto & cell) { return cell.rs_max > 0; });
}

void leave_shared_slot(llama_memory_recurrent & states, llama_seq_id sequence, llama_pos position) {
    // There is a slot for each sequence, so one is free while two share.
    const auto own  = std::find_if(states.cells.begin(), states.cells.end(), [](const auto & cell) { return cell.is_empty(); });
    int32_t &  slot = states.cells[sequence].tail;
    states.cells[slot].seq_id.erase(sequence);
    slot     = own - states.cells.begin();
    own->pos = position;
    own->src = slot;
    own->seq_id.insert(sequence);
    ++states.used;
}

llama_cparams with_copies(const llama_context & ctx, const llama_ubatch & batch) {
    llama_cparams params = ctx.cparams;
    if (const llama_memory_recurrent * states = states_of(ctx)) {
        params.n_rs_seq = count_copies(*states, batch, states->head);
    }
    return params;
}

} // namespace expertd
