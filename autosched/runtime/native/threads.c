// The threads of an exported CPU kernel. In a process that has TVM's runtime, loading the library
// puts TVM's in their place.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "library.h"

enum { MOST_THREADS = 1024, TURNS_BEFORE_SLEEP = 4000 };

typedef struct {
  void* unused;
  int32_t tasks;
} Team;
typedef int (*Task)(int number, Team* team, void* closure);

typedef struct {
  Task task;
  void* closure;
  int tasks;  // 0 for one on each thread.
  _Atomic int status;
} Job;

static void run_share(Job* job, int thread, int threads) {
  Team team = {0, job->tasks ? job->tasks : threads};
  for (int number = thread; number < team.tasks; number += threads) {
    if (job->task(number, &team, job->closure)) job->status = -1;
  }
}

// A process that has OpenMP, as PyTorch's does, lends its threads. Two pools that took turns would
// each spin on the cores that the other needs.
__attribute__((weak)) void GOMP_parallel(void (*work)(void*), void* job, unsigned, unsigned);
__attribute__((weak)) int omp_get_thread_num(void);
__attribute__((weak)) int omp_get_num_threads(void);

static void run_on_openmp(void* job) {
  run_share(job, omp_get_thread_num(), omp_get_num_threads());
}

typedef struct {
  pthread_mutex_t in_use, sleeping;
  pthread_cond_t woken;
  pthread_t workers[MOST_THREADS];
  int threads;  // With the caller. 0 until they start.
  Job* job;     // None tells the workers to end.
  _Atomic unsigned round, unfinished;
} Pool;

#define NEW_POOL {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}
static Pool pool = NEW_POOL;

static void* work(void* thread) {
  for (unsigned seen = 0;; seen++) {
    for (int turn = 0; turn < TURNS_BEFORE_SLEEP && pool.round == seen; turn++) sched_yield();
    if (pool.round == seen) {
      pthread_mutex_lock(&pool.sleeping);
      while (pool.round == seen) pthread_cond_wait(&pool.woken, &pool.sleeping);
      pthread_mutex_unlock(&pool.sleeping);
    }
    if (!pool.job) return 0;
    run_share(pool.job, (intptr_t)thread, pool.threads);
    pool.unfinished--;
  }
}

static void announce(Job* job) {
  pool.job = job;
  pool.unfinished = pool.threads - 1;
  pthread_mutex_lock(&pool.sleeping);
  pool.round++;
  pthread_cond_broadcast(&pool.woken);
  pthread_mutex_unlock(&pool.sleeping);
}

// How many of the first two numbers of a file could be read.
static int read_numbers(const char* path, long* first, long* second) {
  FILE* file = fopen(path, "r");
  if (!file) return 0;
  int found = fscanf(file, "%ld %ld", first, second);
  fclose(file);
  return found;
}

// As the environment says, or one for each physical core within the affinity and the quota.
static long threads_wanted(void) {
  const char* variables[] = {"TVM_NUM_THREADS", "OMP_NUM_THREADS"};
  for (int n = 0; n < 2; n++) {
    const char* setting = getenv(variables[n]);
    if (setting && atol(setting) > 0) return atol(setting);
  }
  cpu_set_t allowed;
  long threads = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
  long shares_cores, quota, period;
  if (read_numbers("/sys/devices/system/cpu/smt/active", &shares_cores, &period) > 0) {
    long cores = sysconf(_SC_NPROCESSORS_ONLN) >> (shares_cores != 0);
    threads = cores < threads ? cores : threads;
  }
  if (read_numbers("/sys/fs/cgroup/cpu.max", &quota, &period) == 2 && quota < threads * period) {
    threads = (quota + period - 1) / period;
  }
  return threads;
}

static void start(void) {
  long wanted = threads_wanted();
  for (pool.threads = 1; pool.threads < wanted && pool.threads < MOST_THREADS; pool.threads++) {
    if (pthread_create(&pool.workers[pool.threads], 0, work, (void*)(intptr_t)pool.threads)) break;
  }
}

static int launch(Task task, void* closure, int tasks) {
  Job job = {task, closure, tasks};
  if (GOMP_parallel) {
    GOMP_parallel(run_on_openmp, &job, 0, 0);
  } else if (pthread_mutex_trylock(&pool.in_use)) {
    run_share(&job, 0, 1);  // Another caller has the cores.
  } else {
    if (!pool.threads) start();
    announce(&job);
    run_share(&job, 0, pool.threads);
    while (pool.unfinished) sched_yield();
    pthread_mutex_unlock(&pool.in_use);
  }
  return job.status;
}

EXPORTED void* __TVMBackendParallelLaunch = launch;

// A fork leaves the threads behind.
static void forget_threads(void) { pool = (Pool)NEW_POOL; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, forget_threads); }

// They must not outlive their code.
__attribute__((destructor)) static void stop(void) {
  if (pthread_mutex_trylock(&pool.in_use)) return;
  announce(0);
  for (int thread = 1; thread < pool.threads; thread++) pthread_join(pool.workers[thread], 0);
}
