#include "reader.h"

#include "ggml.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <utility>

namespace expertd {
namespace {

constexpr size_t n_threads  = 6; // they only wait, each for one range
constexpr int    dont_unmap = 4; // MREMAP_DONTUNMAP, which older headers lack

const size_t page = sysconf(_SC_PAGESIZE);

// Shared, so that the address which a frame has left still leads to it, until the file is mapped there again.
void * new_frame(size_t size) { return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0); }

// After a failure the mapping stays, and a page fault reports it to whoever reads there.
bool read_over(const file_range & bytes, void * frame) {
    const file_range pages = bytes.pages();
    const size_t rest  = pages.offset + pages.size;
    if (const size_t end = bytes.offset + bytes.size; rest < end) {
        posix_fadvise(bytes.file, rest, end - rest, POSIX_FADV_WILLNEED); // a fault would read far more
    }
    frame = frame ? frame : new_frame(pages.size);
    if (frame == MAP_FAILED) {
        return false;
    }
    if (pread(pages.file, frame, pages.size, pages.offset) == ssize_t(pages.size) &&
        mremap(frame, pages.size, pages.size, MREMAP_MAYMOVE | MREMAP_FIXED, pages.address) != MAP_FAILED) {
        return true;
    }
    disk_reader::free_frame(frame, bytes);
    return false;
}

} // namespace

file_range file_range::pages() const { return { address - offset % page, size / page * page, file, offset / page * page }; }

void file_range::map_file() const {
    const size_t before = offset % page;
    if (mmap(address - before, before + size, PROT_READ, MAP_SHARED | MAP_FIXED, file, offset - before) == MAP_FAILED) {
        GGML_ABORT("the model's file cannot be mapped again: raise vm.max_map_count, or give --expert-ram 0");
    }
}

disk_reader::~disk_reader() {
    {
        const std::lock_guard lock(mutex_);
        is_ending_ = true;
    }
    queued_.notify_all();
    for (std::thread & each : threads_) {
        each.join();
    }
}

void disk_reader::start(request & wanted, void * frame) {
    while (threads_.size() < n_threads) {
        threads_.emplace_back(&disk_reader::serve, this);
    }
    {
        const std::lock_guard lock(mutex_);
        wanted.frame      = frame;
        wanted.is_pending = true;
        queue_.push_back(&wanted);
    }
    queued_.notify_one();
}

void disk_reader::await(request & wanted) {
    std::unique_lock lock(mutex_);
    done_.wait(lock, [&] { return !wanted.is_pending; });
}

void * disk_reader::take_frame(request & held) {
    await(held);
    if (!std::exchange(held.is_read, false)) {
        return nullptr;
    }
    const file_range pages = held.bytes.pages();
    void *       frame = mremap(pages.address, pages.size, pages.size, MREMAP_MAYMOVE | dont_unmap, nullptr);
    pages.map_file();
    return frame == MAP_FAILED ? nullptr : frame;
}

void disk_reader::free_frame(void * frame, const file_range & bytes) {
    if (frame) {
        munmap(frame, bytes.pages().size);
    }
}

// It empties the queue before it ends, so that no frame is lost.
void disk_reader::serve() {
    pthread_setname_np(pthread_self(), "expertd-disk");
    std::unique_lock lock(mutex_);
    while (queued_.wait(lock, [&] { return is_ending_ || !queue_.empty(); }), !queue_.empty()) {
        request & next = *queue_.front();
        queue_.pop_front();
        lock.unlock();
        const bool is_read = read_over(next.bytes, next.frame);
        lock.lock();
        next.is_read    = is_read;
        next.is_pending = false;
        done_.notify_all();
    }
}

} // namespace expertd
