package testbed

import "sync"

var (
	sharedCluster shared[*Cluster]
	sharedNodes   = map[Containerd]*shared[*Node]{Containerd2: {}, Containerd16: {}}
)

// SharedCluster returns the cluster that the package's tests share, starting it on first use.
// It has default [ClusterOptions], and refuses to be stopped.
func SharedCluster(t TB) *Cluster {
	t.Helper()
	return sharedCluster.get(t, func(t TB) *Cluster {
		if InGuest() {
			return clusterAt(t, "cluster", bed.hostClusterIP)
		}
		return NewCluster(t, ClusterOptions{})
	})
}

// SharedNode returns the node of the [SharedCluster] that the package's tests share, starting it on
// first use. It has default [NodeOptions], and refuses to be stopped or configured.
func SharedNode(t TB) *Node {
	t.Helper()
	return SharedNodeOn(t, "")
}

// SharedNodeOn is [SharedNode] for a given release of containerd.
func SharedNodeOn(t TB, version Containerd) *Node {
	t.Helper()
	version, cluster := version.orDefault(t), SharedCluster(t)
	return sharedNodes[version].get(t, func(t TB) *Node { return cluster.AddNode(t, NodeOptions{Containerd: version}) })
}

// shared is something that the first test to need it starts for all.
type shared[T any] struct {
	once      sync.Once
	startedBy string
	value     *T // nil if starting failed
}

func (s *shared[T]) get(t TB, start func(TB) T) T {
	t.Helper()
	s.once.Do(func() {
		s.startedBy = t.Name()
		s.value = new(start(forAllTests{t}))
	})
	if s.value == nil {
		t.Fatalf("testbed: a shared part failed to start; see %s", s.startedBy)
	}
	return *s.value
}

// forAllTests owns things that last as long as the bed.
type forAllTests struct{ TB }

func (forAllTests) Cleanup(func()) {}

func isShared(t TB) bool {
	_, ok := t.(forAllTests)
	return ok
}

func refuseIfShared(t TB, shared bool, name string) {
	t.Helper()
	if shared {
		t.Fatalf("testbed: other tests are using %s; start one for this test", name)
	}
}
