package agent

import (
	"context"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/memorymanager"
	"github.com/nodekit/nodekit/topologymanager"
)

// addTopologyManager aligns the resources of every hook that gives hints, a vendor's too.
func (b *Builder) addTopologyManager(context.Context) (err error) {
	cfg := b.Config
	config := topologymanager.Config{
		Policy:  topologymanager.Policy(cfg.TopologyManagerPolicy),
		Scope:   topologymanager.Scope(cfg.TopologyManagerScope),
		Options: cfg.TopologyManagerPolicyOptions,
	}
	if b.Topology, err = topologymanager.New(config, topologymanager.Options{Hinters: b.hinters}); err != nil {
		return err
	}
	b.AddHook(b.Topology)
	return nil
}

func (b *Builder) hinters() (hinters []nodekit.NUMAHinter) {
	for _, hook := range b.Hooks() {
		if hinter, ok := hook.(nodekit.NUMAHinter); ok {
			hinters = append(hinters, hinter)
		}
	}
	return hinters
}

// affinity asks whichever hook chooses NUMA nodes in the end.
func (b *Builder) affinity(pod types.UID, container string) nodekit.NUMAAffinity {
	type chooser interface {
		Affinity(types.UID, string) nodekit.NUMAAffinity
	}
	if topology, ok := b.Hook(TopologyManagerHook).(chooser); ok {
		return topology.Affinity(pod, container)
	}
	return nodekit.NUMAAffinity{}
}

// addMemoryManager keeps Guaranteed pods' memory on their NUMA nodes.
func (b *Builder) addMemoryManager(context.Context) (err error) {
	cfg := b.Config
	config := memorymanager.Config{
		Policy:         memorymanager.Policy(cfg.MemoryManagerPolicy),
		ReservedMemory: cfg.ReservedMemory,
		NodeReserved:   cfg.Reserved(b.Node.Node().Status.Capacity),
	}
	options := memorymanager.Options{RootDir: cfg.RootDir, Affinity: b.affinity, Containers: b.Runtime, Recorder: b.Recorder}
	if b.Memory, err = memorymanager.New(config, options); err != nil {
		return err
	}
	b.AddHook(b.Memory)
	return nil
}
