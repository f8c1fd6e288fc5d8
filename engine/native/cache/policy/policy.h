#pragma once

#include "layout.h"
#include "snapshot.h"

#include <memory>
#include <string>

// Which experts the cache holds and who computes a miss. There is no I/O here, so the engine and replay
// run the very same code.
namespace expertd {

constexpr float classlru_half_life = 128; // tokens

// What the `value` policy weighs. engine/protocol/config.py has the same type, and says what each field means.
struct value_terms {
    float upload_cost    = 1;
    float overlap        = 0;
    float half_life      = 1;
    float margin         = 0;
    float margin_per_use = 0;
    float device_cost    = 0;
    float admission_cost = 0;
    bool  divides        = false;
    bool  weighs_rows    = false;
};

struct cache_settings {
    size_t      size      = 0; // bytes
    float       cpu_share = 0;
    std::string policy    = "classlru";
    value_terms terms     = {};
    bool        zero_slots = false; // `value` as it was in routing logs 1 and 2

    bool  by_value() const { return policy == "value"; }
    float half_life() const { return by_value() ? terms.half_life : classlru_half_life; }

    // Only a cache built with a CPU part has the graph that one needs.
    bool has_cpu_part() const { return cpu_share > 0 || by_value(); }
    bool has_zero_slots() const { return by_value() ? zero_slots : cpu_share > 0; } // see zero_slots.h
};

struct lookup {
    int32_t         layer;
    int32_t         n_tokens;
    int32_t         n_used;
    const int32_t * ids;      // [n_tokens][n_used]
    bool            cpu_part; // the graph can compute misses on the CPU
    bool            more_passes = false; // this step will read the layer again, so its clock stands still
    bool            divisible   = false; // the graph can divide a miss
    uint32_t        drafted     = 0;     // a bit for each token that may yet be rejected
};

struct placed {
    int32_t expert;
    int32_t slot;
};

struct decision {
    size_t               hits;
    std::vector<placed>  uploads; // in expert order
    std::vector<int32_t> cpu;     // experts
    bool                 filling; // the group had empty slots
    std::vector<placed>  later;   // of the CPU's, those that also get a slot, which counts from the next lookup on
    int32_t              device_parts = 0; // so many of the last of the CPU's go over the link; see group_layout::divided_bytes
};

// The slots of one group, as a policy is given them.
struct group_slots {
    const group_layout &                layout;
    int32_t                             n_slots;
    int32_t                             n_zero; // see zero_slots.h
    std::vector<std::vector<int32_t>> & of;     // [layer][expert]; n_slots where not cached
};

class group_policy {
  public:
    virtual ~group_policy() = default;

    virtual void plan(const lookup &, const cache_settings &, decision &) = 0;
    virtual void confirm(uint32_t /* accepted */) {}
    virtual void save(snapshot &) const = 0;
    virtual void load(const snapshot &) = 0; // only on a new policy
};

std::unique_ptr<group_policy> make_classlru(const group_slots &);
std::unique_ptr<group_policy> make_value(const group_slots &, float half_life);

class cache_policy {
  public:
    cache_policy(cache_layout layout, cache_settings settings); // throws on a layout that makes no sense
    cache_policy(const cache_policy &) = delete;

    const cache_layout &   layout() const { return layout_; }
    const cache_settings & settings() const { return settings_; }

    int32_t n_slots(size_t group) const { return n_slots_[group]; }
    int32_t group_of(int32_t layer) const { return layer < layout_.n_layer ? group_of_[layer] : -1; }

    const std::vector<int32_t> & slots(int32_t layer) const { return slots_[layer]; }
    bool holds(int32_t layer, int32_t expert) const { return slots_[layer][expert] < n_slots_[group_of_[layer]]; }

    // For renumbering the slots in use, which no decision depends on.
    void set_slot(int32_t layer, int32_t expert, int32_t slot) { slots_[layer][expert] = slot; }

    // Whether a batch of this size reads the layer through the cache.
    bool serves(int32_t layer, int64_t n_tokens, int64_t n_used) const;

    const decision & plan(const lookup &);

    // Ends a step whose lookups had drafted tokens. Those with a bit in `accepted` now count as uses.
    void confirm(uint32_t accepted);

    // Takes settings that need the same slots, and returns false for any others.
    bool adjust(const cache_settings &);

    snapshot save() const;
    void     load(snapshot); // saved at any size, under any policy

  private:
    void reset();

    cache_layout   layout_;
    cache_settings settings_;
    snapshot       loaded_; // keeps the scores of groups that have no slots just now
    decision       decision_;

    std::vector<int32_t>                       group_of_; // by layer; -1 where its experts are not on the host
    std::vector<int32_t>                       n_slots_;  // by group
    std::vector<std::vector<int32_t>>          slots_;
    std::vector<std::unique_ptr<group_policy>> groups_;
};

} // namespace expertd
