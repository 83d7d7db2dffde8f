package scsi

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/mount-utils"
	"k8s.io/utils/exec"

	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/pod/volume"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const (
	testIQN = "iqn.2026-01.example:disks"
	// The rig's DNS has only this name.
	portalName, portalIP = "san.example", "192.0.2.1"
)

// rig is a manager on a made-up machine, whose /dev and /sys are plain files. It mounts nothing.
type rig struct {
	*testing.T
	*Manager
	exec.Interface // It has only the methods that are used.
	client         *fake.Clientset
	mounts         *mount.FakeMounter

	mu       sync.Mutex
	commands []string
	events   []string
	// answer, if set, is asked about each command first.
	answer func(command string) (output string, err error)
	// takes, if set, says how long each command runs. One that is killed has no effect.
	takes    func(command string) time.Duration
	sessions int
	node     *v1.Node
}

// onRig runs a test under a fake clock.
func onRig(t *testing.T, test func(r *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{T: t, client: fake.NewClientset(), mounts: mount.NewFakeMounter(nil), node: &v1.Node{}}
		h := &host{root: t.TempDir(), exec: r, mounter: func() mount.Interface { return r.mounts }, lookUp: lookUp}
		var err error
		r.Manager, err = newManager(Options{RootDir: t.TempDir(), Node: r, Secrets: r.client.CoreV1(), Recorder: r}, h)
		check.Must(t, err)
		test(r)
	})
}

func lookUp(_ context.Context, name string) ([]string, error) {
	if name != portalName {
		return nil, fmt.Errorf("lookup %s: no such host", name)
	}
	return []string{portalIP}, nil
}

func (r *rig) start() {
	ctx, cancel := context.WithCancel(r.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = r.Manager.Run(ctx) })
	r.Cleanup(func() {
		cancel()
		running.Wait()
	})
	synctest.Wait()
}

func (r *rig) edit(edit func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	edit()
}

func (r *rig) Node() (node *v1.Node) {
	r.edit(func() { node = r.node.DeepCopy() })
	return node
}

func (r *rig) Wake() { r.edit(func() { r.AmendNode(r.node) }) }

// Await looks only once.
func (r *rig) Await(ctx context.Context, condition func(*v1.Node) bool) error {
	if r.Wake(); !condition(r.Node()) {
		<-ctx.Done()
	}
	return ctx.Err()
}

func (r *rig) Event(_ runtime.Object, _, reason, message string) {
	r.edit(func() { r.events = append(r.events, reason+": "+message) })
}

type fakeCommand struct {
	exec.Cmd
	run func() ([]byte, error)
}

func (c fakeCommand) CombinedOutput() ([]byte, error) { return c.run() }

func (r *rig) Command(name string, args ...string) exec.Cmd {
	return r.CommandContext(context.Background(), name, args...)
}

// CommandContext plays iscsiadm for a target whose LUNs 0 and 1 are at every portal.
func (r *rig) CommandContext(ctx context.Context, name string, args ...string) exec.Cmd {
	return fakeCommand{run: func() ([]byte, error) {
		command := strings.ReplaceAll(name+" "+strings.Join(args, " "), r.host.root, "")
		if r.takes != nil {
			if err := background.Sleep(ctx, r.takes(command)); err != nil {
				return nil, err
			}
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		r.commands = append(r.commands, command)
		if r.answer != nil {
			if output, err := r.answer(command); output != "" || err != nil {
				return []byte(output), err
			}
		}
		switch args[len(args)-1] {
		case "--login":
			r.addSession(strings.Replace(args[3], portalName, portalIP, 1), args[7])
		case "--logout":
			for _, s := range r.host.sessionsAt(&iscsiAddress{IQN: testIQN, Iface: args[7]}, args[3]) {
				check.Must(r, os.RemoveAll(r.host.path(sessionClass, string(s))))
			}
		}
		return nil, nil
	}}
}

func exitWith(status int) error {
	return exec.CodeExitError{Err: fmt.Errorf("exit status %d", status), Code: status}
}

// takeCommands returns those that have the text, and forgets all.
func (r *rig) takeCommands(text string) (commands []string) {
	r.edit(func() { commands, r.commands = r.commands, nil })
	return slices.DeleteFunc(commands, func(command string) bool { return !strings.Contains(command, text) })
}

func (r *rig) put(path, content string) {
	check.Must(r, os.MkdirAll(filepath.Dir(r.host.path(path)), 0o755))
	check.Must(r, os.WriteFile(r.host.path(path), []byte(content), 0o644))
}

func (r *rig) link(path, to string) {
	check.Must(r, os.MkdirAll(filepath.Dir(r.host.path(path)), 0o755))
	check.Must(r, os.Symlink(r.host.path(to), r.host.path(path)))
}

func (r *rig) addDisk(name, wwid string) {
	r.put("dev/"+name, "\x00")
	r.put("sys/block/"+name+"/device/state", "running\n")
	r.put("sys/block/"+name+"/device/wwid", wwid+"\n")
	r.put("sys/block/"+name+"/device/delete", "")
}

// addSession gives session N the disks sdN-0 and sdN-1.
func (r *rig) addSession(portal, iface string) {
	r.sessions++
	n := fmt.Sprint(r.sessions)
	address, port, _ := strings.Cut(portal, ":")
	dir := "sys/devices/host" + n + "/session" + n
	r.put(sessionClass+"/session"+n+"/targetname", testIQN+"\n")
	r.put(sessionClass+"/session"+n+"/ifacename", iface+"\n")
	r.link(sessionClass+"/session"+n+"/device", dir)
	r.put(connectionClass+"/connection"+n+":0/persistent_address", address+"\n")
	r.put(connectionClass+"/connection"+n+":0/persistent_port", port+"\n")
	r.put("sys/class/scsi_host/host"+n+"/scan", "")
	for _, lun := range []string{"0", "1"} {
		r.put(dir+"/target"+n+":0:0/"+n+":0:0:"+lun+"/block/sd"+n+"-"+lun, "")
		r.addDisk("sd"+n+"-"+lun, "naa."+lun)
	}
}

func (r *rig) addMap(name string, paths ...string) {
	r.put("dev/"+name, "\x00")
	r.put("sys/block/"+name+"/dm/uuid", "mpath-36001\n")
	r.put("sys/block/"+name+"/dm/suspended", "0\n")
	for _, path := range paths {
		r.put("sys/block/"+name+"/slaves/"+path, "")
		r.put("sys/block/"+path+"/holders/"+name, "")
	}
}

// use has a loop device hold a disk, until the function that it returns is called.
func (r *rig) use(name string) (stop func()) {
	r.put("sys/block/loop0/loop/backing_file", r.host.node(device(name)))
	return func() { check.Must(r, os.RemoveAll(r.host.path("sys/block/loop0"))) }
}

func (r *rig) deleted() []string {
	return slices.DeleteFunc(r.host.names("sys/block/sd*"), func(name string) bool { return r.host.read("sys/block", name, "device/delete") != "1" })
}

func inline(pod string, source v1.VolumeSource) volume.Spec {
	return volume.Spec{
		Pod:    &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", UID: types.UID(pod)}},
		Volume: &v1.Volume{Name: "data", VolumeSource: source},
	}
}

func iscsiVolume(pod string, edit func(*v1.ISCSIVolumeSource)) volume.Spec {
	source := &v1.ISCSIVolumeSource{TargetPortal: "192.0.2.1", IQN: testIQN}
	if edit != nil {
		edit(source)
	}
	return inline(pod, v1.VolumeSource{ISCSI: source})
}

func (r *rig) pluginFor(spec volume.Spec) plugin {
	return plugin{r.Manager, r.transports[slices.IndexFunc(r.transports, func(t transport) bool { return t.provides(spec) })]}
}

func (r *rig) argsFor(spec volume.Spec) volume.SetUpArgs {
	return volume.SetUpArgs{Spec: spec, Dir: filepath.Join(r.opts.RootDir, "pods", string(spec.Pod.UID))}
}

// tryConnect is as much of SetUp as needs neither the controller nor root.
func (r *rig) tryConnect(spec volume.Spec) (device, error) {
	d, request, err := r.pluginFor(spec).claimFor(r.argsFor(spec))
	if err != nil {
		return "", err
	}
	return r.connect(r.Context(), d, request)
}

func (r *rig) mustConnect(spec volume.Spec, want device) {
	r.Helper()
	got, err := r.tryConnect(spec)
	check.Must(r, err)
	check.Equal(r, "the device", got, want)
}

// tearDown also waits for what follows at once.
func (r *rig) tearDown(spec volume.Spec) {
	check.Must(r, r.pluginFor(spec).TearDown(r.Context(), volume.TearDownArgs{UID: spec.Pod.UID, Dir: r.argsFor(spec).Dir}))
	synctest.Wait()
}

func (r *rig) wantInUse(names ...v1.UniqueVolumeName) {
	r.Helper()
	check.Equal(r, "volumesInUse", fmt.Sprint(r.Node().Status.VolumesInUse), fmt.Sprint(names))
}

func wantError(t testing.TB, err error, part string) {
	t.Helper()
	check.Contains(t, "the error", fmt.Sprint(err), part)
}
