// Shares numbered tasks among threads: PyTorch's OpenMP pool where there is one, else threads of our own.
#pragma once

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

using i64 = int64_t;

struct Threads {
  void (*openmp_entry)(void (*work)(void*), void* data, unsigned threads, unsigned flags);  // may be null
  i64 count;
};

// Hands out each of the numbers below `count` once.
class Tasks {
 public:
  explicit Tasks(i64 count) : count(count) {}
  bool take(i64& task) { return (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < count; }
  const i64 count;

 private:
  i64 next = 0;
};

// Runs `work(tasks)` on up to `threads.count` threads and waits for them all.
template <class Work>
void share(const Threads& threads, i64 task_count, const Work& work) {
  struct Job {
    const Work& work;
    Tasks tasks;
    static void run(void* job) { static_cast<Job*>(job)->work(static_cast<Job*>(job)->tasks); }
    static void* run_thread(void* job) { return run(job), nullptr; }
  } job{work, Tasks(task_count)};

  if (threads.count <= 1 || task_count <= 1) return Job::run(&job);
  // Always the whole pool: OpenMP ends the threads that a smaller team leaves out, and PyTorch would restart them.
  if (threads.openmp_entry) return threads.openmp_entry(Job::run, &job, unsigned(threads.count), 0);

  const i64 wanted = (threads.count < task_count ? threads.count : task_count) - 1;
  pthread_t* others = static_cast<pthread_t*>(malloc(wanted * sizeof(pthread_t)));
  i64 started = 0;
  while (others && started < wanted && pthread_create(others + started, nullptr, Job::run_thread, &job) == 0) ++started;
  Job::run(&job);
  while (started > 0) pthread_join(others[--started], nullptr);
  free(others);
}

// Runs `work(tasks)` on each thread. It returns false, without taking a task, if it could not allocate its buffers.
template <class Work>
bool run(const Threads& threads, i64 task_count, const Work& work) {
  bool finished = false;
  share(threads, task_count, [&](Tasks& tasks) {
    if (work(tasks)) __atomic_store_n(&finished, true, __ATOMIC_RELAXED);
  });
  return finished;
}
