// SPDX-License-Identifier: (GPL-2.0-only OR BSD-2-Clause)

// Measures how long the threads of containers wait for a CPU, and who had it meanwhile.
//
// Every hook runs with interrupts off. Whatever belongs to a run queue or to a
// task on it is written only under that queue's lock, so only `offences` needs atomics.
// Times are in nanoseconds.

#include "kernel.h"

// The kernel lets only programs with such a licence read its structures.
char _license[] SEC("license") = "Dual BSD/GPL";

#define BUCKETS 21       // of the histogram; the last has no bound
#define FIRST_BOUND 4000 // each further bound is twice the one before
#define TURNS 8          // that a CPU remembers
#define MAX_NESTING 8    // of cgroups, from a container's down

enum cause { SELF, NEIGHBOUR, SYSTEM, QUOTA, CAUSES };

// Whose a cgroup is. User space gives out the numbers, from 1, and never twice.
struct owner {
	u64 pod;
	u64 container; // 0 for the pod's own cgroup, which has the sandbox
};

struct counters {
	u64 waits[BUCKETS];
	u64 delay[CAUSES];
	u64 preemptions[CAUSES];
};

struct pair {
	u64 victim;   // a container
	u64 offender; // a pod
};

struct offence {
	u64 delay;
	u64 preemptions;
};

// A thread's wait for a CPU. It has one leg for each run queue that it passes through.
struct wait {
	u64 container;      // 0 unless the thread is waiting
	u64 since;          // the start of this leg
	u64 throttle_clock; // at that time, or one of the two values below
	u64 delay;          // of earlier legs, less what the quota caused
};

#define MOVED (~0ULL)
#define MOVED_THROTTLED (~1ULL) // as by a new cpuset; the next queue shares the spent quota

// Who had a CPU lately. Pod 0 is the system, idling included.
struct history {
	u64 newest;
	struct turn {
		u64 since;
		u64 pod;
	} turns[TURNS];
};

// User space adds and removes the keys of these two.
MAP(owners, BPF_MAP_TYPE_HASH, u64, struct owner, 8192, BPF_F_NO_PREALLOC);
MAP(counters, BPF_MAP_TYPE_PERCPU_HASH, u64, struct counters, 4096, BPF_F_NO_PREALLOC);
// The hooks add to these. They are preallocated, for an allocation could wake a
// task and so deadlock on the run queue.
MAP(offences, BPF_MAP_TYPE_LRU_HASH, struct pair, struct offence, 16384, 0);
MAP(waits, BPF_MAP_TYPE_LRU_HASH, u32, struct wait, 32768, 0);
// The loader gives this an entry for each CPU.
MAP(histories, BPF_MAP_TYPE_ARRAY, u32, struct history, 1, 0);

INLINE u64 min(u64 a, u64 b) { return a < b ? a : b; }

// Two readings of a clock on different CPUs can be out of order.
INLINE u64 elapsed(u64 from, u64 to) { return to > from ? to - from : 0; }

// Returns the owner of the task's cgroup or its nearest ancestor, or zeros.
INLINE struct owner owner_of(struct task_struct *task)
{
	struct cgroup *cgroup = task->cgroups->dfl_cgrp;
	for (int i = 0; i < MAX_NESTING; i++) {
		struct cgroup_subsys_state *parent = cgroup->self.parent;
		if (!parent)
			break;
		u64 id = cgroup->kn->id;
		struct owner *owner = bpf_map_lookup_elem(&owners, &id);
		if (owner)
			return *owner;
		cgroup = parent->cgroup;
	}
	return (struct owner){};
}

INLINE struct wait *wait_of(struct task_struct *task)
{
	u32 thread = task->pid;
	return bpf_map_lookup_elem(&waits, &thread);
}

INLINE struct history *history_of(struct task_struct *task)
{
	u32 cpu = task->se.cfs_rq->rq->cpu;
	return bpf_map_lookup_elem(&histories, &cpu);
}

// Returns a clock that advances only through throttling.
INLINE u64 throttle_clock(struct cfs_rq *queue)
{
	if (!HAS_FIELD(queue->throttled_clock_self))
		return queue->throttled_clock_pelt_time;
	u64 since = queue->throttled_clock_self;
	return queue->throttled_clock_self_time + (since ? elapsed(since, queue->rq->clock) : 0);
}

// Returns how much of a leg the task's own quota caused. Where the kernel shows
// only that it had a part, that is all of the leg, lest a bystander be blamed.
INLINE u64 held_by_quota(struct cfs_rq *queue, struct wait *wait, u64 leg)
{
	if (wait->throttle_clock == MOVED_THROTTLED)
		return leg;
	if (wait->throttle_clock == MOVED) {
		// Did a throttle begin during the leg? The margin is for the two clocks' difference.
		u64 now = queue->rq->clock_pelt - queue->rq->lost_idle_time;
		return elapsed(queue->throttled_clock_pelt, now) < leg + leg / 8 ? leg : 0;
	}
	u64 held = elapsed(wait->throttle_clock, throttle_clock(queue));
	if (HAS_FIELD(queue->throttled_clock_self))
		return min(held, leg);
	return held || queue->throttle_count ? leg : 0;
}

// Records what the pod `by`, or the system, did to a container.
INLINE void blame(struct owner victim, struct counters *count, u64 by, u64 delay, u64 preemptions)
{
	enum cause cause = by == victim.pod ? SELF : by ? NEIGHBOUR : SYSTEM;
	count->delay[cause] += delay;
	count->preemptions[cause] += preemptions;
	if (cause != NEIGHBOUR)
		return;

	struct pair pair = {victim.container, by};
	struct offence *offence = bpf_map_lookup_elem(&offences, &pair);
	if (!offence) {
		bpf_map_update_elem(&offences, &pair, &(struct offence){delay, preemptions}, BPF_NOEXIST);
		return;
	}
	if (delay)
		__sync_fetch_and_add(&offence->delay, delay);
	if (preemptions)
		__sync_fetch_and_add(&offence->preemptions, preemptions);
}

// Divides a delay that ends now among those who had the CPU during it. If it
// goes back further than the history, each one's part is stretched alike.
INLINE void share_out(struct owner victim, struct counters *count, struct history *history, u64 delay, u64 now)
{
	u64 newest = history->newest;
	u64 known = elapsed(history->turns[(newest + 1) % TURNS].since, now) + 1;
	u64 stretch = delay > known ? (delay << 10) / known : 1 << 10;
	for (u64 age = 0; age < TURNS && delay; age++) {
		struct turn *turn = &history->turns[(newest - age) % TURNS];
		u64 part = min(elapsed(turn->since, now), delay);
		part = age == TURNS - 1 ? delay : min(part * stretch >> 10, delay);
		blame(victim, count, turn->pod, part, 0);
		delay -= part;
		now = turn->since;
	}
}

INLINE void begin_wait(struct task_struct *task, struct wait *wait, struct owner owner, u64 now)
{
	struct wait begun = {owner.container, now, throttle_clock(task->se.cfs_rq), 0};
	u32 thread = task->pid;
	if (wait)
		*wait = begun;
	else
		bpf_map_update_elem(&waits, &thread, &begun, BPF_NOEXIST);
}

// A throttle is taken to be the first part of the leg, and the queueing the last.
INLINE void end_leg(struct task_struct *task, struct wait *wait, struct owner owner, struct counters *count,
		    struct history *history, u64 now)
{
	u64 leg = elapsed(wait->since, now);
	u64 held = held_by_quota(task->se.cfs_rq, wait, leg);
	count->delay[QUOTA] += held;
	wait->delay += leg - held;
	share_out(owner, count, history, leg - held, now);
}

INLINE void observe(struct counters *count, u64 delay)
{
	int bucket = 0;
	for (u64 bound = FIRST_BOUND; bucket < BUCKETS - 1 && delay > bound; bound *= 2)
		bucket++;
	count->waits[bucket]++;
}

INLINE void switch_out(struct task_struct *task, int preempted, u64 next_pod, u64 now)
{
	if (task->__state == TASK_DEAD) {
		u32 thread = task->pid;
		bpf_map_delete_elem(&waits, &thread);
		return;
	}
	struct owner owner = owner_of(task);
	if (!owner.container)
		return;
	struct wait *wait = wait_of(task);
	if (!preempted && task->__state != TASK_RUNNING) {
		if (wait) // It may have been woken before it was asleep.
			wait->container = 0;
		return;
	}
	begin_wait(task, wait, owner, now);

	struct counters *count = bpf_map_lookup_elem(&counters, &owner.container);
	if (!count)
		return;
	if (task->se.cfs_rq->throttle_count)
		count->preemptions[QUOTA]++;
	else
		blame(owner, count, next_pod, 0, 1);
}

INLINE void switch_in(struct task_struct *task, struct owner owner, struct history *history, u64 now)
{
	struct wait *wait = wait_of(task);
	if (!wait)
		return;
	struct counters *count = bpf_map_lookup_elem(&counters, &owner.container);
	if (count && wait->container == owner.container) {
		end_leg(task, wait, owner, count, history, now);
		observe(count, wait->delay);
	}
	wait->container = 0;
}

// The arguments of a tracepoint come as an array.
SEC("tp_btf/sched_switch")
int on_switch(u64 *args)
{
	struct task_struct *prev = (void *)args[1], *next = (void *)args[2];
	struct history *history = history_of(next);
	if (!history)
		return 0;
	struct owner owner = owner_of(next);
	u64 now = bpf_ktime_get_ns();

	switch_out(prev, args[0], owner.pod, now);
	if (owner.container)
		switch_in(next, owner, history, now);
	if (history->turns[history->newest % TURNS].pod != owner.pod)
		history->turns[++history->newest % TURNS] = (struct turn){now, owner.pod};
	return 0;
}

// This runs in the waker, or in an interrupt: only the argument says who waits.
SEC("tp_btf/sched_wakeup")
int on_wakeup(u64 *args)
{
	struct task_struct *task = (void *)args[0];
	struct owner owner = owner_of(task);
	if (!owner.container)
		return 0;
	// A task that was preempted on its way to sleep is waiting already.
	struct wait *wait = wait_of(task);
	if (!wait || wait->container != owner.container)
		begin_wait(task, wait, owner, bpf_ktime_get_ns());
	return 0;
}

SEC("tp_btf/sched_wakeup_new")
int on_wakeup_new(u64 *args)
{
	struct task_struct *task = (void *)args[0];
	struct owner owner = owner_of(task);
	if (owner.container)
		begin_wait(task, wait_of(task), owner, bpf_ktime_get_ns());
	return 0;
}

// The task is still on its old queue here, and the new one is out of reach.
SEC("tp_btf/sched_migrate_task")
int on_migrate(u64 *args)
{
	struct task_struct *task = (void *)args[0];
	struct wait *wait = wait_of(task);
	if (!wait || !wait->container)
		return 0;
	struct owner owner = owner_of(task);
	struct counters *count = bpf_map_lookup_elem(&counters, &owner.container);
	struct history *history = history_of(task);
	if (!count || !history || wait->container != owner.container)
		return 0;
	u64 now = bpf_ktime_get_ns();
	end_leg(task, wait, owner, count, history, now);
	wait->since = now;
	wait->throttle_clock = task->se.cfs_rq->throttle_count ? MOVED_THROTTLED : MOVED;
	return 0;
}
