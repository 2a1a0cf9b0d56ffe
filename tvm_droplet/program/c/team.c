/* The threads that share one call's parallel loops. The caller is the first of them.
 *
 * TVM's pool belongs to the calling thread and OpenMP's to the process, and both hang after a
 * fork. This one belongs to its model, and starts anew in a child.
 */
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime.h"

/* A worker stays awake long enough to bridge a serial kernel, or two calls in a row. */
#define AWAKE_SECS 0.002
enum { SPINS_BEFORE_YIELDING = 512 };
enum { IDLE, ASLEEP, POSTED, RUNNING, DISMISSED };

typedef struct {
  _Alignas(ALIGNMENT) atomic_int state;
  Team *team;
  pthread_t thread;
  Block *blocks;
} Seat;

struct Team {
  int size, started; /* the caller counts in both */
  unsigned generation;
  Task task;
  void *closure;
  Group group;
  atomic_int has_failed;
  Error error;
  Seat seats[];
};

static unsigned generation; /* counts the forks that led to this process */
static _Thread_local Team *own_team;
_Thread_local int is_alone;

static void note_fork(void) { generation++; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, note_fork); }

/* Whether the state is still `value` after a short while. */
static int stays(Seat *seat, int value) {
  for (int i = 0; i < SPINS_BEFORE_YIELDING; i++) {
    if (seat->state != value) return 0;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }
  sched_yield();
  return 1;
}

static int change(Seat *seat, int from, int to) {
  return atomic_compare_exchange_strong(&seat->state, &from, to);
}

static void post(Seat *seat, int state) {
  if (atomic_exchange(&seat->state, state) == ASLEEP)
    syscall(SYS_futex, &seat->state, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static void run_task(Team *team, int number) {
  if (team->task(number, &team->group, team->closure) && !atomic_exchange(&team->has_failed, 1))
    team->error = last_error;
}

static void *work(void *own_seat) {
  Seat *seat = own_seat;
  own_blocks = &seat->blocks;
  while (seat->state != DISMISSED) {
    for (double bedtime = now() + AWAKE_SECS; stays(seat, IDLE);)
      if (now() > bedtime) change(seat, IDLE, ASLEEP);
    while (seat->state == ASLEEP)
      syscall(SYS_futex, &seat->state, FUTEX_WAIT_PRIVATE, ASLEEP, NULL, NULL, 0);
    if (change(seat, POSTED, RUNNING)) {
      run_task(seat->team, seat - seat->team->seats);
      seat->state = IDLE;
    }
  }
  return NULL;
}

/* With as many workers as the limits allow now, and as the system grants. */
static void start(Team *team) {
  cpu_set_t mask;
  int has_mask = read_mask(&mask), cores = usable_cores();
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before); /* signals are for the program's own threads */
  for (team->started = 1; team->started < team->size && team->started < cores; team->started++) {
    Seat *seat = &team->seats[team->started];
    seat->state = IDLE;
    blocks_free(&seat->blocks);
    if (pthread_create(&seat->thread, NULL, work, seat)) break;
    if (has_mask) pthread_setaffinity_np(seat->thread, sizeof mask, &mask);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  team->generation = generation;
}

int run_in_parallel(Task task, void *closure, int tasks) {
  Team *team = own_team;
  if (!team || tasks || is_alone) { /* a loop inside another, or one that fixes its count */
    Group group = {NULL, tasks ? tasks : 1};
    for (int number = 0; number < group.tasks; number++)
      if (task(number, &group, closure)) return -1;
    return 0;
  }
  if (!team->started || team->generation != generation) start(team);
  own_team = NULL;
  team->task = task, team->closure = closure, team->group.tasks = team->started;
  for (int i = 1; i < team->started; i++) post(&team->seats[i], POSTED);
  run_task(team, 0);
  /* A worker that has not even begun may have lost its core. */
  for (int i = 1; i < team->started; i++)
    if (change(&team->seats[i], POSTED, IDLE)) run_task(team, i);
  for (int i = 1; i < team->started; i++)
    while (stays(&team->seats[i], RUNNING)) continue;
  own_team = team;
  if (!team->has_failed) return 0;
  last_error = team->error;
  return -1;
}

void *__TVMBackendParallelLaunch = run_in_parallel;

Team *create_team(int threads) {
  Team *team = allocate(sizeof(Team) + threads * sizeof(Seat));
  if (!team) return NULL;
  *team = (Team){.size = threads};
  for (int i = 0; i < threads; i++) team->seats[i] = (Seat){.team = team};
  return team;
}

void lead_team(Team *team) {
  own_team = team, own_blocks = &team->seats[0].blocks, team->has_failed = 0;
}

int run_team(Team *team, const Variant *variant, char *const *io, const char *wanted, char *arena,
             const int64_t *sizes) {
  lead_team(team);
  int status = variant->run(io, wanted, arena, sizes);
  own_team = NULL, own_blocks = NULL;
  if (!status) return 0;
  /* A kernel that fails does not give its blocks back. */
  for (int i = 0; i < team->size; i++) blocks_free(&team->seats[i].blocks);
  return last_error.status ? last_error.status : fail(FAILED, "a kernel failed");
}

void rest_team(Team *team) {
  for (int i = 1; i < team->started; i++) change(&team->seats[i], IDLE, ASLEEP);
}

void destroy_team(Team *team) {
  for (int i = 1; i < team->started && team->generation == generation; i++) {
    post(&team->seats[i], DISMISSED);
    pthread_join(team->seats[i].thread, NULL);
  }
  for (int i = 0; i < team->size; i++) blocks_free(&team->seats[i].blocks);
  free(team);
}
