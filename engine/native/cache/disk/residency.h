#pragma once

#include "reader.h"

#include <functional>
#include <map>
#include <set>
#include <tuple>

namespace expertd {

// One matrix of one expert.
struct piece : disk_reader::request {
    int32_t  layer = 0, expert = 0;
    uint64_t last_use  = 0; // by a reply; 0 for never
    int32_t  card_hits = 0; // of replies, since one last missed the card

  private:
    friend class residency;

    // The order in which they leave RAM.
    enum kind { on_card, of_prompts, of_replies };
    using rank = std::tuple<kind, int64_t, piece *>;

    enum { absent, in_use, idle } state = absent;
    rank place; // while idle
};

// Which pieces RAM holds. First to leave are those that have settled on the card. Next are those that only prompts have
// read, the newest first, so that the next chunk finds some. Last are those of replies, the least recently used first.
class residency {
  public:
    explicit residency(std::function<bool(const piece &)> is_on_card) : is_on_card_(std::move(is_on_card)) {}

    size_t held_bytes() const { return held_; }
    size_t room() const { return room_; }
    void   set_room(size_t bytes);

    // Keeps a piece until it is released. Returns the bytes that it has started to read: none if the piece is there, or
    // if all the room is in use.
    size_t acquire(piece &);
    void   await(piece & wanted) { reader_.await(wanted); }

    // Releases all but the pieces of this layer, or all but the newest so many bytes.
    void release_all_but(int32_t layer);
    void release_down_to(size_t bytes);

    // Call it when a piece's uses have changed.
    void rank_again(piece &);

  private:
    void    make_idle(piece &);
    void    unlist(piece & listed) { idle_[listed.bytes.size].erase(listed.place); }
    piece * next_to_leave(size_t preferred_size);
    void *  evict(piece &);

    std::function<bool(const piece &)> is_on_card_;

    size_t  room_ = 0, held_ = 0, in_use_bytes_ = 0;
    int64_t n_released_ = 0;

    std::deque<piece *>                     in_use_; // the oldest first
    std::map<size_t, std::set<piece::rank>> idle_;   // by size

    disk_reader reader_;
};

} // namespace expertd
