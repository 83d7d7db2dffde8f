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
	found, podsUp, err := m.survey(ctx)
	if err != nil {
		return fmt.Errorf("looking for containers with devices: %w", err)
	}
	m.mu.Lock()
	before := len(m.offers)
	m.reconcile(found, podsUp)
	grew := len(m.offers) > before
	m.mu.Unlock()
	if grew {
		m.opts.NodeChanged()
	}
	return nil
}

// survey returns the containers that are live or in a sandbox that is up, the oldest first,
// and the pods of those sandboxes.
func (m *Manager) survey(ctx context.Context) (found []*runtimeapi.Container, podsUp sets.Set[types.UID], _ error) {
	if m.opts.Runtime == nil {
		return nil, nil, nil
	}
	up, podsUp := sets.New[string](), sets.New[types.UID]()
	ready := &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY}
	for sandbox, err := range m.opts.Runtime.Sandboxes(ctx, &runtimeapi.PodSandboxFilter{State: ready}) {
		if err != nil {
			return nil, nil, err
		}
		up.Insert(sandbox.Id)
		podsUp.Insert(podOf(sandbox.Labels))
	}
	for c, err := range m.opts.Runtime.Containers(ctx, nil) {
		if err != nil {
			return nil, nil, err
		}
		if podOf(c.Labels) == "" {
			continue
		}
		if up.Has(c.PodSandboxId) || c.State == runtimeapi.ContainerState_CONTAINER_RUNNING {
			found = append(found, c)
		}
	}
	slices.SortStableFunc(found, func(a, b *runtimeapi.Container) int { return cmp.Compare(a.CreatedAt, b.CreatedAt) })
	return found, podsUp, nil
}

func podOf(labels map[string]string) types.UID {
	return types.UID(labels[kubelettypes.KubernetesPodUIDLabel])
}

// podContainer names a container across its restarts.
type podContainer struct {
	pod  types.UID
	name string
}

// reconcile lets what runs overrule the checkpoint.
func (m *Manager) reconcile(found []*runtimeapi.Container, podsUp sets.Set[types.UID]) {
	r := &m.recovery
	r.running = podsUp.Difference(r.cleared)
	live := sets.New[podContainer]()
	for _, c := range found {
		uid, name := podOf(c.Labels), c.GetMetadata().GetName()
		if r.cleared.Has(uid) {
			continue
		}
		r.running.Insert(uid)
		isLive := c.State != runtimeapi.ContainerState_CONTAINER_EXITED
		if isLive {
			live.Insert(podContainer{uid, name})
		}
		var entries []entry
		if json.Unmarshal([]byte(c.Annotations[devicesAnnotation]), &entries) == nil {
			for _, e := range entries {
				if _, recorded := m.ledger[uid][e.slot()]; isLive || !recorded {
					m.ledger.set(uid, e.slot(), e.grant())
					m.expect(e.slot().resource)
				}
			}
			continue
		}
		if _, doubted := r.doubted[uid]; isLive && (doubted || r.checkpointLost) {
			m.doubt(uid)
			r.doubted[uid][name] = &suspect{id: c.Id}
		}
	}
	maps.DeleteFunc(r.doubted, func(_ types.UID, suspects map[string]*suspect) bool { return len(suspects) == 0 })
	if m.opts.Runtime != nil {
		m.dropClashes(live)
	}
	r.surveyed, r.cleared = true, nil
	m.markChanged()
}

// dropClashes leaves each device to one pod, where a stale checkpoint has it in two. A live
// container always keeps what it has. Any other that loses gets new devices when it starts.
func (m *Manager) dropClashes(live sets.Set[podContainer]) {
	type deviceKey struct {
		resource v1.ResourceName
		id       string
	}
	owners := map[deviceKey]types.UID{}
	keep := func(uid types.UID, s slot, g grant) {
		for id := range g.devices {
			owners[deviceKey{s.resource, id}] = uid
		}
	}
	clashes := func(uid types.UID, s slot, g grant) bool {
		for id := range g.devices {
			if owner, owned := owners[deviceKey{s.resource, id}]; owned && owner != uid {
				return true
			}
		}
		return false
	}
	for uid, pod := range m.ledger {
		for s, g := range pod {
			if live.Has(podContainer{uid, s.container}) {
				keep(uid, s, g)
			}
		}
	}
	// A sandbox that is up may have its pod's devices, so those pods go first.
	all, running := sets.KeySet(m.ledger), m.recovery.running
	for _, uid := range slices.Concat(sets.List(all.Intersection(running)), sets.List(all.Difference(running))) {
		for s, g := range m.ledger[uid] {
			if live.Has(podContainer{uid, s.container}) {
				continue
			}
			if clashes(uid, s, g) {
				delete(m.ledger[uid], s)
			} else {
				keep(uid, s, g)
			}
		}
	}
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

// noteEnded clears a container of doubt, because it has exited or is about to start again.
func (m *Manager) noteEnded(uid types.UID, container string) {
	suspects := m.recovery.doubted[uid]
	if suspects[container] == nil {
		return
	}
	if delete(suspects, container); len(suspects) == 0 {
		delete(m.recovery.doubted, uid)
		m.markChanged()
	}
	m.wakeWaitingSoon()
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

// traceDevices reads the environment of a pod's suspects, in which most plugins name the
// devices, and clears those that have ended.
func (m *Manager) traceDevices(ctx context.Context, uid types.UID) error {
	m.mu.Lock()
	suspects := maps.Clone(m.recovery.doubted[uid])
	m.mu.Unlock()
	for name, s := range suspects {
		response, err := m.opts.Runtime.RuntimeService().ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: s.id, Verbose: true})
		isGone := status.Code(err) == codes.NotFound
		if err != nil && !isGone {
			return fmt.Errorf("looking for a container's devices: %w", err)
		}
		m.mu.Lock()
		// Pods are woken only by news, or one that waits would wake itself for ever.
		if s.words == nil {
			s.words = wordsOfEnvironment(response.GetInfo()["info"])
			m.inferDevices()
			m.wakeWaitingSoon()
		}
		if isGone || response.GetStatus().GetState() == runtimeapi.ContainerState_CONTAINER_EXITED {
			m.noteEnded(uid, name)
		}
		m.mu.Unlock()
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

// inferDevices grants a suspect the devices that it names, if those are just as many as it asked
// for, and no other pod has one of them.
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
			if len(named) != d.count {
				continue
			}
			if others := m.ledger.without(sets.New(uid)); !others.taken(d.resource, reserved).HasAny(named.ids()...) {
				m.ledger.set(uid, d.slot, grant{progress: inUse, devices: named})
				m.markChanged()
			}
		}
	}
}
