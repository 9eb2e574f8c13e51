#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

namespace ltblas {

// A thread-safe cache that forgets its least recently used value. Values are shared, so one that
// is evicted while in use lives until that use ends.
template <typename Key, typename Value>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  // `make` runs under the lock, so that racing threads build a value once. If it throws, the cache
  // is unchanged.
  template <typename Make>
  std::shared_ptr<Value> GetOrMake(const Key& key, Make&& make) {
    std::lock_guard lock(mutex_);
    if (auto found = index_.find(key); found != index_.end()) {
      newest_first_.splice(newest_first_.begin(), newest_first_, found->second);
      return found->second->second;
    }
    std::shared_ptr<Value> value = make();
    newest_first_.emplace_front(key, value);
    index_.emplace(key, newest_first_.begin());
    if (index_.size() > capacity_) {
      index_.erase(newest_first_.back().first);
      newest_first_.pop_back();
    }
    return value;
  }

  size_t size() const {
    std::lock_guard lock(mutex_);
    return index_.size();
  }

 private:
  using Entries = std::list<std::pair<Key, std::shared_ptr<Value>>>;

  const size_t capacity_;
  mutable std::mutex mutex_;
  Entries newest_first_;
  std::map<Key, typename Entries::iterator> index_;
};

}  // namespace ltblas
