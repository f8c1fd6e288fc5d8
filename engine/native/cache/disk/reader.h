#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

namespace expertd {

// Some bytes of a mapped file.
struct file_range {
    char * address;
    size_t size;
    int    file;
    size_t offset;

    // Most of their pages: as many wherever they begin, and none of those that the next bytes get.
    file_range pages() const;

    // Puts the file's own pages there, in place of whatever was.
    void map_file() const;
};

// Reads ranges into memory of our own, a *frame*, and lays that over the file's mapping. An address holds the file's
// bytes at every moment, so any thread may read any of them: at worst it waits for a page fault.
//
// The page cache would take ten times the CPU's time for the same bytes, since it clears, charges and maps each page
// anew. A frame goes from one range to the next with its page tables.
class disk_reader {
  public:
    struct request {
        file_range bytes;
        void * frame      = nullptr; // while it waits for a thread
        bool   is_pending = false;
        bool   is_read    = false; // else the file is still mapped there
    };

    disk_reader() = default;
    disk_reader(const disk_reader &) = delete;
    ~disk_reader();

    // `frame` is one of this size that `take_frame` returned, or null.
    void start(request &, void * frame);
    void await(request &);

    // Gives the range back to the file. Returns its frame for `start` or `free_frame`, or null.
    void *      take_frame(request &);
    static void free_frame(void * frame, const file_range &);

  private:
    void serve();

    std::mutex               mutex_;
    std::condition_variable  queued_, done_;
    std::deque<request *>    queue_;
    bool                     is_ending_ = false;
    std::vector<std::thread> threads_;
};

} // namespace expertd
