package topologymanager_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"testing/fstest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/kubelet/config/v1beta1"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/cpumanager"
	"github.com/nodekit/nodekit/memorymanager"
	"github.com/nodekit/nodekit/topologymanager"
)

// fourResources asks for about width nodes' worth of each resource. On a fragmented machine,
// each resource is partly taken on two nodes in three, regardless of the others.
func fourResources(random *rand.Rand, count, width int, fragmented bool) (hints []nodekit.NUMAHint) {
	names := []v1.ResourceName{"cpu", "memory", "example.com/gpu", "example.com/nic"}
	for i, total := range []int64{16, 64 << 30, 2, 8} {
		free := make([]int64, count)
		for id := range free {
			free[id] = total
			if fragmented && random.IntN(3) > 0 {
				free[id] = random.Int64N(total)
			}
		}
		hints = append(hints, hintOf(names[i], int64(width)*total-random.Int64N(total), total, free...))
	}
	return hints
}

// BenchmarkAdmission proposes and admits a pod with 4 resources. It goes round 40 requests
// that are 1 to 8 nodes wide, and also reports the time of the slowest.
func BenchmarkAdmission(b *testing.B) {
	for _, count := range []int{8, 64} {
		for _, state := range []string{"empty", "fragmented"} {
			for _, policy := range policies[1:] {
				for _, closest := range []bool{false, true} {
					b.Run(fmt.Sprintf("nodes=%d/%s/%s/closest=%t", count, state, policy, closest), func(b *testing.B) {
						random := rand.New(rand.NewPCG(1, 0))
						requests := make([][]nodekit.NUMAHint, 40)
						for i := range requests {
							requests[i] = fourResources(random, count, min(1+i%8, count-1), state == "fragmented")
						}
						turn, pod := 0, newPod("pod", "app")
						m := newManager(configOf(policy, closest), sysfsOf(firstNodes(count), pairedDistance),
							hinterFunc(func(nodekit.NUMAArgs) ([]nodekit.NUMAHint, error) { return requests[turn], nil }))
						measure(b, len(requests), func(i int) {
							turn = i
							err := errors.Join(m.ProposePod(b.Context(), nodekit.ProposeArgs{Pod: pod}), admit(m, pod))
							if _, refused := errors.AsType[*nodekit.RefusalError](err); !refused {
								check(b, err)
							}
						})
					})
				}
			}
		}
	}
}

// machine has real CPU and memory managers, on nodes of 16 CPUs and 64 GiB.
type machine struct {
	topology *topologymanager.Manager
	cpus     *cpumanager.Manager
	memory   *memorymanager.Manager
	devices  []nodekit.NUMAHint
}

type noContainers struct{ nodekit.ContainerUpdater }

func (noContainers) LiveContainers(context.Context) ([]nodekit.LiveContainer, error) { return nil, nil }

func newMachine(config topologymanager.Config, count int) *machine {
	sysfs := sysfsOf(firstNodes(count), pairedDistance)
	for id := range count {
		sysfs[fmt.Sprintf("devices/system/node/node%d/meminfo", id)] = &fstest.MapFile{Data: fmt.Appendf(nil, "Node %d MemTotal: %d kB\n", id, 64<<20)}
	}
	var cpus []cpumanager.CPU
	for id := range 16 * count {
		cpus = append(cpus, cpumanager.CPU{ID: id, Core: id / 2, L3: id / 16, NUMANode: id / 16, Socket: id / 32})
	}
	layout := must(cpumanager.NewTopology(cpus))

	m := &machine{}
	m.topology = must(topologymanager.New(config, topologymanager.Options{Sysfs: sysfs, Hinters: func() []nodekit.NUMAHinter {
		return []nodekit.NUMAHinter{always(m.devices...), m.memory, m.cpus}
	}}))
	m.cpus = must(cpumanager.New(must(cpumanager.NewPolicy(cpumanager.PolicyConfig{Name: "static", ReservedCPUs: cpuset.New(0)})), noContainers{},
		cpumanager.Options{Affinity: m.topology.Affinity, Topology: func() (*cpumanager.Topology, error) { return layout, nil }}))
	reserved := []v1beta1.MemoryReservation{{Limits: v1.ResourceList{v1.ResourceMemory: resource.MustParse("1Gi")}}}
	m.memory = must(memorymanager.New(memorymanager.Config{Policy: memorymanager.Static, ReservedMemory: reserved},
		memorymanager.Options{Affinity: m.topology.Affinity, Sysfs: sysfs}))
	return m
}

// admit has every hook propose and then admit, as pod/lifecycle does.
func (m *machine) admit(pod *v1.Pod) error {
	hooks := []nodekit.Proposer{m.topology, m.memory, m.cpus}
	for _, hook := range hooks {
		if err := hook.ProposePod(context.Background(), nodekit.ProposeArgs{Pod: pod}); err != nil {
			return err
		}
	}
	for _, hook := range hooks {
		if err := admit(hook, pod); err != nil {
			return err
		}
	}
	return nil
}

func (m *machine) release(pod *v1.Pod) (err error) {
	for _, hook := range []nodekit.Releaser{m.cpus, m.memory, m.topology} {
		err = errors.Join(err, hook.ReleasePod(context.Background(), nodekit.EndArgs{UID: pod.UID}))
	}
	return err
}

func guaranteed(uid string, cpus, gibibytes int64) *v1.Pod {
	pod := newPod(uid, "app")
	limits := v1.ResourceList{v1.ResourceCPU: *resource.NewQuantity(cpus, resource.DecimalSI), v1.ResourceMemory: *resource.NewQuantity(gibibytes<<30, resource.BinarySI)}
	pod.Spec.Containers[0].Resources = v1.ResourceRequirements{Requests: limits, Limits: limits}
	return pod
}

// BenchmarkAdmissionWithManagers proposes, admits and releases a pod that is 1 or 2 nodes
// wide, with the real CPU and memory managers and hints for two devices. It writes no state file.
func BenchmarkAdmissionWithManagers(b *testing.B) {
	for _, count := range []int{8, 64} {
		for _, state := range []string{"empty", "fragmented"} {
			for _, policy := range policies {
				b.Run(fmt.Sprintf("nodes=%d/%s/%s", count, state, policy), func(b *testing.B) {
					random, m := rand.New(rand.NewPCG(1, 0)), newMachine(configOf(policy, true), count)
					if state == "fragmented" {
						for i := range 2 * count {
							check(b, m.admit(guaranteed(fmt.Sprint("old", i), 1+random.Int64N(8), 1+random.Int64N(32))))
						}
					}
					var pods []*v1.Pod
					var devices [][]nodekit.NUMAHint
					for i := range 8 {
						width := 1 + i%2
						pods = append(pods, guaranteed("pod", int64(16*width-8), int64(64*width-32)))
						devices = append(devices, fourResources(random, count, width, state == "fragmented")[2:])
					}
					measure(b, len(pods), func(i int) {
						m.devices = devices[i]
						err := m.admit(pods[i])
						if _, refused := errors.AsType[*nodekit.RefusalError](err); !refused {
							check(b, err)
						}
						check(b, m.release(pods[i]))
					})
				})
			}
		}
	}
}

// measure goes round some cases. Each one's best time counts towards the slowest, which
// keeps a busy machine out of that figure.
func measure(b *testing.B, cases int, run func(i int)) {
	best := map[int]time.Duration{}
	for turn := 0; b.Loop(); turn = (turn + 1) % cases {
		start := time.Now()
		run(turn)
		if took := time.Since(start); best[turn] == 0 || took < best[turn] {
			best[turn] = took
		}
	}
	var slowest time.Duration
	for _, took := range best {
		slowest = max(slowest, took)
	}
	b.ReportMetric(float64(slowest), "slowest-ns")
}
