// SPDX-License-Identifier: (GPL-2.0-only OR BSD-2-Clause)

// What runqueue.c needs of the kernel. Only the names of these fields matter:
// the loader finds their offsets in the running kernel's BTF.

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long s64;

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct kernfs_node {
	u64 id;
};

struct cgroup_subsys_state {
	struct cgroup *cgroup;
	struct cgroup_subsys_state *parent;
};

struct cgroup {
	struct cgroup_subsys_state self;
	struct kernfs_node *kn;
};

struct css_set {
	struct cgroup *dfl_cgrp; // in the v2 tree
};

// One CPU's run queue.
struct rq {
	int cpu;
	u64 clock;
	u64 clock_pelt;
	unsigned long lost_idle_time;
};

// One cgroup's part of that. It is throttled when its quota or an ancestor's is used up.
struct cfs_rq {
	struct rq *rq;
	int throttle_count;
	// When the last throttle began, and the sum of those that have ended, by a
	// clock that slows down with the CPU.
	u64 throttled_clock_pelt;
	u64 throttled_clock_pelt_time;
	// The same by rq.clock, since Linux 6.6. The first is 0 between throttles.
	u64 throttled_clock_self;
	u64 throttled_clock_self_time;
};

struct sched_entity {
	struct cfs_rq *cfs_rq;
};

struct task_struct {
	unsigned int __state;
	int pid;
	struct sched_entity se;
	struct css_set *cgroups;
};

#pragma clang attribute pop

#define TASK_RUNNING 0
#define TASK_DEAD 0x80

#define BPF_MAP_TYPE_HASH 1
#define BPF_MAP_TYPE_ARRAY 2
#define BPF_MAP_TYPE_PERCPU_HASH 5
#define BPF_MAP_TYPE_LRU_HASH 9
#define BPF_F_NO_PREALLOC 1
#define BPF_NOEXIST 1

static void *(*const bpf_map_lookup_elem)(void *map, const void *key) = (void *)1;
static long (*const bpf_map_update_elem)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*const bpf_map_delete_elem)(void *map, const void *key) = (void *)3;
static u64 (*const bpf_ktime_get_ns)(void) = (void *)5;

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define HAS_FIELD(field) __builtin_preserve_field_info(field, 2)

// MAP declares a map, in the form that loaders read from BTF.
#define MAP(name, map_type, key_type, value_type, entries, flags) \
	struct {                                                  \
		int (*type)[map_type];                            \
		int (*max_entries)[entries];                      \
		int (*map_flags)[flags];                          \
		key_type *key;                                    \
		value_type *value;                                \
	} name SEC(".maps")
