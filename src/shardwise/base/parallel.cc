#include "shardwise/base/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <thread>

namespace shardwise {
namespace {

int MaxThreads() {
  int64_t threads = std::thread::hardware_concurrency();
#ifdef __linux__
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof(cpus), &cpus) == 0)
    threads = CPU_COUNT(&cpus);
#endif
  if (const char* text = std::getenv("OMP_NUM_THREADS")) {
    const int64_t limit = std::strtoll(text, nullptr, 10);
    if (limit > 0) threads = std::min(threads, limit);
  }
  return static_cast<int>(std::max<int64_t>(threads, 1));
}

// Threads claim ranges as they go, so one that wakes late, or that shares its
// core with a spinning BLAS thread, simply does less.
struct Job {
  // A body that runs out of memory must neither end a worker's thread nor leave
  // the workers with a job that is gone, so the caller gets the error later.
  void Work() {
    try {
      for (int64_t at = next.fetch_add(step); at < count;
           at = next.fetch_add(step)) {
        body(at, std::min(at + step, count));
      }
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }

  absl::FunctionRef<void(int64_t, int64_t)> body;
  int64_t count;
  int64_t step;
  std::atomic<int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error;
};

// Waking a thread takes longer than many a kernel, and an op's kernels come in
// quick succession. A longer spin would take the cores from BLAS.
template <typename Done>
void Await(std::unique_lock<std::mutex>& lock, std::condition_variable& signal,
           const Done& done) {
  const auto end =
      std::chrono::steady_clock::now() + std::chrono::microseconds(150);
  lock.unlock();
  while (!done() && std::chrono::steady_clock::now() < end) sched_yield();
  lock.lock();
  signal.wait(lock, done);
}

class Pool {
 public:
  int threads() const { return threads_; }

  // Serves one caller at a time. Any other works alone.
  void Run(Job& job, int helpers) {
    if (taken_.exchange(true)) return job.Work();
    Grow(helpers);
    {
      const std::lock_guard lock(mutex_);
      job_ = &job;
      seats_ = helpers;
    }
    for (int i = 0; i < helpers; ++i) wake_.notify_one();
    job.Work();
    std::unique_lock lock(mutex_);
    seats_ = 0;
    Await(lock, done_, [this] { return working_ == 0; });
    taken_ = false;
  }

 private:
  // Through pthreads, which reports failure where std::thread would throw.
  void Grow(int workers) {
    if (workers_ >= workers) return;
    // Workers inherit the mask: Ctrl-C belongs to the application's threads.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; workers_ < workers; ++workers_) {
      if (pthread_create(&thread, nullptr, Serve, this) != 0) break;
      pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  static void* Serve(void* self) {
    Pool& pool = *static_cast<Pool*>(self);
    std::unique_lock lock(pool.mutex_);
    while (true) {
      Await(lock, pool.wake_, [&] { return pool.seats_ > 0; });
      --pool.seats_;
      ++pool.working_;
      Job& job = *pool.job_;
      lock.unlock();
      job.Work();
      lock.lock();
      if (--pool.working_ == 0) pool.done_.notify_one();
    }
  }

  const int threads_ = MaxThreads();
  std::atomic<bool> taken_ = false;
  int workers_ = 0;  // Belongs to the caller that has taken the pool.

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable wake_;
  std::condition_variable done_;
  Job* job_ = nullptr;
  // These two are also read without it, by those who spin.
  std::atomic<int> seats_ = 0;  // How many more workers may join the job.
  std::atomic<int> working_ = 0;
};

// Never freed, since workers wait on it until the process ends.
std::atomic<Pool*> shared_pool = nullptr;

// A forked child has none of the workers, so it starts a pool of its own.
[[maybe_unused]] const int kPoolForkHandler =
    pthread_atfork(nullptr, nullptr, [] { shared_pool = nullptr; });

Pool& SharedPool() {
  Pool* pool = shared_pool;
  if (pool != nullptr) return *pool;
  auto* fresh = new Pool;
  if (shared_pool.compare_exchange_strong(pool, fresh)) return *fresh;
  delete fresh;
  return *pool;
}

}  // namespace

void RunOnThreads(int64_t count, int64_t work,
                  absl::FunctionRef<void(int64_t, int64_t)> body) {
  Pool& pool = SharedPool();
  const int64_t threads =
      std::min({int64_t{pool.threads()}, count, work / (kParallelWork / 2)});
  if (threads <= 1) return body(0, count);
  constexpr int64_t kRangesEach = 16;
  Job job{body, count, CeilDiv(count, threads * kRangesEach)};
  pool.Run(job, static_cast<int>(threads - 1));
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace shardwise
