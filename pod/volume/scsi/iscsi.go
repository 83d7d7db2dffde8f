package scsi

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/dirlist"
	"github.com/nodekit/nodekit/internal/event"
	"github.com/nodekit/nodekit/pod/volume"
)

// iscsi reaches disks through open-iscsi. The LUNs of one target share its sessions.
type iscsi struct {
	host     *host
	secrets  corev1.SecretsGetter
	recorder nodekit.EventRecorder
	// records is held while iscsiadm changes something: by the name of an interface, by a portal
	// for its discovery, and by [sessionKey] for a login or logout.
	records background.NameLocks
	// connected has the *iscsiAddress of each disk that this agent has begun to connect, by its
	// directory. Until a disk is mounted, nothing else shows that it needs its sessions.
	connected sync.Map
}

func (*iscsi) pluginName() string { return "kubernetes.io/iscsi" }

func (*iscsi) provides(spec volume.Spec) bool {
	source, _ := iscsiSource(spec)
	return source != nil
}

func (t *iscsi) parse(spec volume.Spec) (*request, error) {
	source, name := iscsiSource(spec)
	a, err := parseISCSIAddress(source, name)
	if err != nil {
		return nil, err
	}
	// After a restart, only the kernel knows whose disk is mounted in the directory.
	if err := t.host.checkInitiator(a); err != nil {
		return nil, err
	}
	return &request{
		id:        source.TargetPortal + ":" + a.IQN + ":" + a.LUN,
		dir:       a.dir(),
		initiator: a.InitiatorName,
		fsType:    source.FSType,
		readOnly:  source.ReadOnly,
		connect: func(ctx context.Context, dir string) ([]device, error) {
			credentials, err := readCHAP(ctx, t.secrets, source, spec.Pod.Namespace)
			if err != nil {
				return nil, err
			}
			return t.connect(ctx, dir, *a, credentials, spec.Pod)
		},
		// Simple targets give the same WWIDs as others do, so those count only within a target.
		peers: func() []device { return t.host.lunsOf(t.host.sessions(a.IQN), anyLUN) },
	}, nil
}

func (*iscsi) listDisks(parent string) (dirs []string, _ error) {
	ifaces, err := dirlist.AtDepth(parent, 1)
	for _, iface := range ifaces {
		if strings.HasPrefix(filepath.Base(iface), ifacePrefix) {
			more, moreErr := dirlist.AtDepth(iface, 1)
			dirs, err = append(dirs, more...), errors.Join(err, moreErr)
		}
	}
	return dirs, err
}

func (*iscsi) identifies(id, dir string) bool {
	match := iscsiIDPattern.FindStringSubmatch(id)
	if match == nil {
		return false
	}
	portal, _ := parsePortal(match[1])
	return filepath.Base(dir) == iscsiDirName(portal, match[2], match[3])
}

func (t *iscsi) connect(ctx context.Context, dir string, a iscsiAddress, credentials chap, pod *v1.Pod) (paths []device, _ error) {
	portals, failure := t.host.resolve(ctx, a.Portals)
	a.addPortals(portals...)
	if err := a.save(dir); err != nil {
		return nil, err
	}
	if err := t.register(ctx, dir, &a); err != nil {
		return nil, err
	}
	var sessions []session
	for _, portal := range portals {
		opened, err := t.openPath(ctx, &a, portal, credentials)
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		sessions, failure = append(sessions, opened...), errors.Join(failure, err)
	}
	err := await(ctx, func() bool {
		paths = t.host.working(t.host.lunsOf(sessions, a.LUN))
		return len(paths) >= len(sessions)
	})
	if err != nil {
		return nil, err
	}
	if len(paths) < len(sessions) {
		failure = errors.Join(failure, fmt.Errorf("target %s shows LUN %s in %d of %d sessions", a.IQN, a.LUN, len(paths), len(sessions)))
	}
	if len(paths) == 0 {
		return nil, fmt.Errorf("failed to get any path for iscsi disk: %w", failure)
	}
	if failure != nil {
		event.Pod(t.recorder, pod).Warningf("MissingVolumePath", "Volume %q is used without some of its paths: %v", a.VolName, failure)
	}
	return paths, nil
}

// register keeps a disk's sessions and interface from being removed, and makes that interface.
func (t *iscsi) register(ctx context.Context, dir string, a *iscsiAddress) error {
	if a.InitiatorName == "" {
		t.connected.Store(dir, a)
		return nil
	}
	unlock, err := t.records.LockContext(ctx, ifacePrefix+a.Iface)
	if err != nil {
		return err
	}
	defer unlock()
	// The other disk may have no session yet.
	if t.anyConnected(func(other *iscsiAddress) bool {
		return other.Iface == a.Iface && other.InitiatorName != a.InitiatorName
	}) {
		return otherInitiatorError(a)
	}
	t.connected.Store(dir, a)
	return t.host.cloneIface(ctx, a)
}

func (t *iscsi) anyConnected(matches func(*iscsiAddress) bool) bool {
	for _, a := range t.connected.Range {
		if matches(a.(*iscsiAddress)) {
			return true
		}
	}
	return false
}

// openPath logs in to a portal, unless there is a session, and scans for the LUN.
func (t *iscsi) openPath(ctx context.Context, a *iscsiAddress, portal string, credentials chap) ([]session, error) {
	unlock, err := t.awaitTurn(ctx, sessionKey(a, portal))
	if err != nil {
		return nil, err
	}
	defer unlock()
	if len(t.host.sessionsAt(a, portal)) == 0 {
		if err := t.discover(ctx, a, portal, credentials); err != nil {
			return nil, fmt.Errorf("iscsi: failed to sendtargets to portal %s: %w", portal, credentials.redact(err))
		}
		if err := t.host.logIn(ctx, a, portal, credentials); err != nil {
			return nil, credentials.redact(err)
		}
	}
	sessions := t.host.sessionsAt(a, portal)
	if len(sessions) == 0 {
		return nil, fmt.Errorf("the login to %s has left no session with that address", portal)
	}
	for _, s := range sessions {
		if err := t.host.scan(s, a.LUN); err != nil {
			return nil, err
		}
	}
	return sessions, nil
}

// discover takes the portal's lock, because its targets share one record of credentials.
func (t *iscsi) discover(ctx context.Context, a *iscsiAddress, portal string, credentials chap) error {
	unlock, err := t.awaitTurn(ctx, portal)
	if err != nil {
		return err
	}
	defer unlock()
	return t.host.discover(ctx, discoveryRecord(a, portal), credentials.discovery)
}

func sessionKey(a *iscsiAddress, portal string) string { return a.IQN + " at " + portal }

// awaitTurn gives up on a lock after one command's time. Otherwise, at a portal that is down,
// a pod would wait for the failures of all pods before it.
func (t *iscsi) awaitTurn(ctx context.Context, key string) (unlock func(), _ error) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	unlock, err := t.records.LockContext(ctx, key)
	if err != nil {
		return nil, fmt.Errorf("other volumes are still waiting for %s: %w", key, err)
	}
	return unlock, nil
}

func (t *iscsi) disconnect(ctx context.Context, dir string) error {
	a, err := iscsiAddressOf(dir)
	if err != nil {
		return err
	}
	if err := t.host.remove(ctx, t.host.lunsOf(t.host.sessionsAt(a, a.Portals...), a.LUN)); err != nil {
		return err
	}
	// This comes first, or two LUNs that go together might each leave the logout to the other.
	t.connected.Delete(dir)
	for _, portal := range a.Portals {
		err = errors.Join(err, t.closePath(ctx, a, portal))
	}
	if err != nil {
		return err
	}
	if err := t.dropIface(ctx, a); err != nil {
		return err
	}
	return removeRecord(dir)
}

// closePath logs out of a portal, unless another LUN needs the session.
func (t *iscsi) closePath(ctx context.Context, a *iscsiAddress, portal string) error {
	unlock, err := t.records.LockContext(ctx, sessionKey(a, portal))
	if err != nil {
		return err
	}
	defer unlock()
	shares := func(other *iscsiAddress) bool {
		return other.IQN == a.IQN && other.Iface == a.Iface && slices.Contains(other.Portals, portal)
	}
	// The kernel knows of the other users: an earlier agent's pods, a CSI driver, the host itself.
	if t.anyConnected(shares) || slices.ContainsFunc(t.host.lunsOf(t.host.sessionsAt(a, portal), anyLUN), t.host.inUse) {
		return nil
	}
	return t.host.logOut(ctx, a, portal)
}

// dropIface deletes the interface that was made for an initiatorName, after its last disk.
func (t *iscsi) dropIface(ctx context.Context, a *iscsiAddress) error {
	if !a.hasOwnIface() {
		return nil
	}
	unlock, err := t.records.LockContext(ctx, ifacePrefix+a.Iface)
	if err != nil {
		return err
	}
	defer unlock()
	if t.anyConnected(func(other *iscsiAddress) bool { return other.Iface == a.Iface }) {
		return nil
	}
	return t.host.deleteIface(ctx, a.Iface)
}
