package deviceplugin

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit/internal/background"
)

// Runtime is a CRI runtime. A *criclient.Client is one.
type Runtime interface {
	Sandboxes(ctx context.Context, filter *runtimeapi.PodSandboxFilter) iter.Seq2[*runtimeapi.PodSandbox, error]
	Containers(ctx context.Context, filter *runtimeapi.ContainerFilter) iter.Seq2[*runtimeapi.Container, error]
	RuntimeService() runtimeapi.RuntimeServiceClient
}

// recovery is what the manager found running when it started.
type recovery struct {
	// surveying is held while the runtime is asked. The manager's lock guards the rest.
	surveying      background.Mutex
	surveyed       bool
	checkpointLost bool
	// cleared pods are known to have no devices. It is kept only until the survey.
	cleared sets.Set[types.UID]
	// running pods had a sandbox that was up.
	running sets.Set[types.UID]
	// doubted pods have live containers, here by name, whose devices are not on record.
	doubted map[types.UID]map[string]*suspect
}

// A suspect is a live container that may have devices.
type suspect struct {
	id string
	// words are those of its environment. They are nil until it has been traced.
	words sets.Set[string]
}

func newRecovery() recovery {
	return recovery{cleared: sets.New[types.UID](), running: sets.New[types.UID](), doubted: map[types.UID]map[string]*suspect{}}
}

// open reads the files and looks at what runs, unless that has been done.
func (m *Manager) open(ctx context.Context) error {
	m.recovery.surveying.Lock()
	defer m.recovery.surveying.Unlock()
	if m.recovery.surveyed {
		return nil
	}
	if err := m.Load(ctx); err != nil {
		return err
	}
	found, err := m.survey(ctx)
	if err != nil {
		return fmt.Errorf("looking for containers with devices: %w", err)
	}
	m.mu.Lock()
	before := len(m.offers)
	m.reconcile(found)
	grew := len(m.offers) > before
	m.mu.Unlock()
	if grew {
		m.opts.NodeChanged()
	}
	return nil
}

// survey returns the containers that are live or in a sandbox that is up, the oldest first.
func (m *Manager) survey(ctx context.Context) (found []*runtimeapi.Container, _ error) {
	if m.opts.Runtime == nil {
		return nil, nil
	}
	up := sets.New[string]()
	ready := &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY}
	for sandbox, err := range m.opts.Runtime.Sandboxes(ctx, &runtimeapi.PodSandboxFilter{State: ready}) {
		if err != nil {
			return nil, err
		}
		up.Insert(sandbox.Id)
	}
	for c, err := range m.opts.Runtime.Containers(ctx, nil) {
		if err != nil {
			return nil, err
		}
		if c.Labels[kubelettypes.KubernetesPodUIDLabel] != "" && (up.Has(c.PodSandboxId) || c.State == runtimeapi.ContainerState_CONTAINER_RUNNING) {
			found = append(found, c)
		}
	}
	slices.SortStableFunc(found, func(a, b *runtimeapi.Container) int { return cmp.Compare(a.CreatedAt, b.CreatedAt) })
	return found, nil
}

// reconcile lets what runs overrule the checkpoint.
func (m *Manager) reconcile(found []*runtimeapi.Container) {
	r := &m.recovery
	for _, c := range found {
		uid := types.UID(c.Labels[kubelettypes.KubernetesPodUIDLabel])
		if r.cleared.Has(uid) {
			continue
		}
		r.running.Insert(uid)
		isLive := c.State != runtimeapi.ContainerState_CONTAINER_EXITED
		var entries []entry
		if json.Unmarshal([]byte(c.Annotations[devicesAnnotation]), &entries) == nil {
			for _, e := range entries {
				if _, recorded := m.ledger[uid][e.slot()]; isLive || !recorded {
					m.ledger.set(uid, e.slot(), e.grant())
					m.expect(e.slot().resource)
					m.changed = true
				}
			}
		} else if _, doubted := r.doubted[uid]; isLive && (doubted || r.checkpointLost) {
			m.doubt(uid)
			r.doubted[uid][c.GetMetadata().GetName()] = &suspect{id: c.Id}
		}
	}
	for uid, suspects := range r.doubted {
		if len(suspects) == 0 {
			m.clearOfDoubt(uid)
		}
	}
	r.surveyed, r.cleared = true, nil
}

func (m *Manager) doubt(uid types.UID) {
	if r := &m.recovery; r.doubted[uid] == nil && !r.cleared.Has(uid) {
		r.doubted[uid] = map[string]*suspect{}
	}
}

// clearOfDoubt notes that a pod has no devices, and reports whether it was doubted.
func (m *Manager) clearOfDoubt(uid types.UID) bool {
	r := &m.recovery
	if !r.surveyed {
		r.cleared.Insert(uid)
	}
	r.running.Delete(uid)
	_, doubted := r.doubted[uid]
	if doubted {
		delete(r.doubted, uid)
		m.markChanged()
	}
	return doubted
}

// noteEnded is for a container that is about to start, so that its old instance has ended.
func (m *Manager) noteEnded(uid types.UID, container string) {
	suspects := m.recovery.doubted[uid]
	if suspects[container] == nil {
		return
	}
	if delete(suspects, container); len(suspects) == 0 {
		delete(m.recovery.doubted, uid)
		m.markChanged()
	}
	m.tasks.Go(func(context.Context) { m.wakeWaiting() })
}

// unaccounted yields the demands of a doubted pod's live containers that have no grant.
func (m *Manager) unaccounted(spec *v1.Pod) iter.Seq2[demand, *suspect] {
	return func(yield func(demand, *suspect) bool) {
		for _, d := range demandsOf(spec) {
			_, recorded := m.ledger[spec.UID][d.slot]
			if s := m.recovery.doubted[spec.UID][d.container]; s != nil && !recorded && !yield(d, s) {
				return
			}
		}
	}
}

// awaitAccount holds a resource back while some container may have devices of it that nobody can name.
func (m *Manager) awaitAccount(uid types.UID, resource v1.ResourceName) error {
	for other := range m.recovery.doubted {
		p := m.pods[other]
		if p == nil {
			return m.wait(uid, "the checkpoint of devices was lost: waiting for pod %s to be restored or released", other)
		}
		for d := range m.unaccounted(p.spec) {
			if d.resource == resource {
				return m.wait(uid, "the checkpoint of devices was lost, and with it which of %s container %s of pod %s/%s has: none is given out until that ends",
					resource, d.container, p.spec.Namespace, p.spec.Name)
			}
		}
	}
	return nil
}

// traceDevices reads the environment of a pod's suspects, in which most plugins name the devices.
func (m *Manager) traceDevices(ctx context.Context, uid types.UID) error {
	m.mu.Lock()
	suspects := slices.Collect(maps.Values(m.recovery.doubted[uid]))
	m.mu.Unlock()
	for _, s := range suspects {
		response, err := m.opts.Runtime.RuntimeService().ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: s.id, Verbose: true})
		if err != nil && status.Code(err) != codes.NotFound {
			return fmt.Errorf("looking for a container's devices: %w", err)
		}
		m.mu.Lock()
		s.words = wordsOfEnvironment(response.GetInfo()["info"])
		m.inferDevices()
		m.mu.Unlock()
		m.wakeWaiting()
	}
	return nil
}

// wordsOfEnvironment reads the OCI spec, which containerd and CRI-O both show.
func wordsOfEnvironment(info string) sets.Set[string] {
	var verbose struct {
		RuntimeSpec struct{ Process struct{ Env []string } }
	}
	_ = json.Unmarshal([]byte(info), &verbose) // Another runtime's container stays in doubt.
	words := sets.New[string]()
	for _, variable := range verbose.RuntimeSpec.Process.Env {
		_, value, _ := strings.Cut(variable, "=")
		for word := range strings.FieldsFuncSeq(value, func(r rune) bool { return strings.ContainsRune(",; ", r) }) {
			// A bare number could mean anything.
			if strings.Trim(word, "0123456789") != "" {
				words.Insert(word)
			}
		}
	}
	return words
}

// inferDevices grants a suspect the devices that it names, if those are just as many as it asked for.
func (m *Manager) inferDevices() {
	for uid := range m.recovery.doubted {
		p := m.pods[uid]
		if p == nil {
			continue
		}
		for d, s := range m.unaccounted(p.spec) {
			inv, named := m.offers[d.resource].inventory(), devices{}
			for word := range s.words {
				if device, ok := inv.devices[word]; ok {
					named[word] = device.nodes
				}
			}
			if len(named) == d.count {
				m.ledger.set(uid, d.slot, grant{progress: inUse, devices: named})
				m.markChanged()
			}
		}
	}
}
