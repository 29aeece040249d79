// The memory of a call's values. A block that nothing reads any more serves the next value, or the thread's next call,
// so that it is still in cache and costs no page faults.
#pragma once

#include "tensor.h"

namespace recexport {

class Arena {
 public:
  // A block with one holder.
  void* take(int64_t bytes) {
    Block* best = nullptr;
    for (Block& block : blocks_) {
      const bool fits = kReuses && !block.holders && block.bytes >= bytes && block.bytes <= 2 * bytes + kSmall;
      if (fits && (!best || block.bytes < best->bytes)) best = &block;
    }
    if (!best) {
      // The next request's sizes will differ a little.
      if (kReuses) bytes = round_up(bytes + 1, std::max(kSmall, int64_t(1) << (61 - __builtin_clzll(bytes | 4))));
      best = &blocks_.emplace_back(Block{allocate(bytes), std::max<int64_t>(bytes, 1)});
    }
    best->holders = 1, best->was_used = true;
    return best->memory.get();
  }

  // Changes the number of holders of the block that has this address, if any has.
  void hold(const void* address, int more) {
    for (Block& block : blocks_) {
      const auto offset = std::uintptr_t(address) - std::uintptr_t(block.memory.get());
      if (offset < std::uintptr_t(block.bytes)) return void(block.holders += more);
    }
  }

  // Hands over the block that starts here, or null.
  Memory release(const void* data) {
    const auto found =
        std::find_if(blocks_.begin(), blocks_.end(), [&](const Block& each) { return each.memory.get() == data; });
    if (found == blocks_.end()) return nullptr;
    Memory memory = std::move(found->memory);
    blocks_.erase(found);
    return memory;
  }

  void finish() {
    if (!kReuses || blocks_.size() > 128 || total() > kKept / 4) {
      const auto is_idle = [](const Block& block) { return !kReuses || !block.was_used; };
      blocks_.erase(std::remove_if(blocks_.begin(), blocks_.end(), is_idle), blocks_.end());
      if (total() > kKept) blocks_.clear();
    }
    for (Block& block : blocks_) block.holders = 0, block.was_used = false;
  }

 private:
#if defined(__SANITIZE_ADDRESS__) || defined(FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
  static constexpr bool kReuses = false;  // which would hide a read past a value's end
#else
  static constexpr bool kReuses = true;
#endif
  static constexpr int64_t kSmall = 1024, kKept = 256 << 20;

  struct Block {
    Memory memory;
    int64_t bytes;
    int holders = 0;
    bool was_used = false;  // by this call
  };

  int64_t total() const {
    int64_t bytes = 0;
    for (const Block& block : blocks_) bytes += block.bytes;
    return bytes;
  }

  std::vector<Block> blocks_;
};

}  // namespace recexport
