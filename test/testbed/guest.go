package testbed

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// guestVar is set in the guest, by the unit in tools/guest.
const guestVar = "NODEKIT_TESTBED_GUEST"

// bootPatience suits an emulator on a heavily loaded machine.
const bootPatience = 4 * Patience

// These are on the disk that the host makes for each run, which the guest mounts at guestDisk.
const (
	guestDisk   = "/testbed"
	guestBinary = "tests"
	handoffFile = "handoff.json"
	seccompFile = "libseccomp.so.2"
)

// The guest writes these in its log directory.
const (
	startedFile = "started"
	resultFile  = "exit-code"
)

// guestTools are the parts of .tools that the guest gets.
var guestTools = []string{
	"bin/busybox", "bin/containerd", "bin/containerd-shim-runc-v2", "bin/ctr", "bin/runc", "bin/kubectl", "bin/kubelet",
	"bin/csi-node-driver-registrar",
	"cni/bridge", "cni/host-local", "cni/loopback", "cni/portmap",
}

// handoff is what the host tells the guest.
type handoff struct {
	Args, Env     []string
	CACert, CAKey []byte
	ClusterIP     string
	// LogDir is the host's, and is mounted at the same path.
	LogDir string
}

// layout is qemu's arguments for a guest's CPUs and memory.
type layout []string

var (
	twoCPUs    = layout{"-m", "4G", "-smp", "2"}
	twoSockets = layout{
		"-m", "4G", "-smp", "8,sockets=2,cores=2,threads=2",
		"-object", "memory-backend-ram,id=m0,size=2G", "-numa", "node,memdev=m0,cpus=0-3",
		"-object", "memory-backend-ram,id=m1,size=2G", "-numa", "node,memdev=m1,cpus=4-7",
	}
)

// MainInGuest is [Main] for tests that need cgroup v2, systemd or a machine to themselves.
// It boots an emulated machine with 4 GiB and two CPUs, and runs the same test binary there.
//
// The tests use the bed as usual and see the guest's /sys and /proc, but not the repository. Only
// the control plane stays on the host, so the [SharedCluster] is the only cluster. Emulation is
// slow and uneven: never time anything there.
func MainInGuest(m interface{ Run() int }) { guestHost{layout: twoCPUs}.main(m.Run) }

// MainInNUMAGuest is [MainInGuest] with 8 CPUs: two sockets, each a NUMA node with two cores of
// two threads. It is slower, since a guest's CPUs take turns on one of the host's.
func MainInNUMAGuest(m interface{ Run() int }) { guestHost{layout: twoSockets}.main(m.Run) }

// InGuest reports whether this process runs in the emulated machine.
func InGuest() bool { return os.Getenv(guestVar) != "" }

// guestHost is what runs on the host in place of the tests. It is also their TB there.
type guestHost struct {
	layout layout
	// cutsPower means that the tests may call CutPower.
	cutsPower bool
}

func (guestHost) Helper()        {}
func (guestHost) Name() string   { return "the guest's host" }
func (guestHost) Failed() bool   { return false }
func (guestHost) Cleanup(func()) {}

func (guestHost) Logf(format string, args ...any)     { fmt.Fprintf(os.Stderr, format+"\n", args...) }
func (t guestHost) Errorf(format string, args ...any) { t.Fatalf(format, args...) }

func (t guestHost) Fatalf(format string, args ...any) {
	t.Logf(format, args...)
	os.Exit(1)
}

// main is the test binary's, on either side.
func (t guestHost) main(tests func() int) {
	if InGuest() {
		os.Exit(runAsGuest(tests))
	}
	Main(t)
}

func (t guestHost) Run() int {
	logDir := filepath.Join(bed.LogDir, "guest")
	must(t, os.Mkdir(logDir, 0o755))
	agent := AgentBinary(t)
	disk := makeGuestDisk(t, agent, t.cutsPower, handoff{
		// The other flags with a file's name would have the guest write where the host can't see.
		Args: slices.DeleteFunc(slices.Clone(os.Args), func(arg string) bool {
			return strings.HasPrefix(arg, "-test.testlogfile") || strings.HasPrefix(arg, "-test.gocoverdir")
		}),
		// The host has fewer CPUs than the guest, so threads that spin for work only take it from others.
		Env:    []string{"GOMAXPROCS=2", "NODEKIT_VERBOSITY=" + os.Getenv("NODEKIT_VERBOSITY")},
		CACert: bed.ca.CertPEM, CAKey: bed.ca.KeyPEM, ClusterIP: SharedCluster(t).ip, LogDir: logDir,
	})
	must(t, ip(
		"tuntap add guest mode tap",
		"link set guest up master "+bridge,
		"route add 10.201.0.0/16 via "+guestIP,
	))

	console := &process{log: filepath.Join(logDir, "console.log")}
	qemuErr := t.boot(disk, logDir, console)
	if hasAskedForPowerCut(logDir) {
		must(t, os.Remove(filepath.Join(logDir, startedFile)))
		console = &process{log: filepath.Join(logDir, "console-after-power-cut.log")}
		qemuErr = guestHost{layout: t.layout}.boot(disk, logDir, console)
	}
	result, err := os.ReadFile(filepath.Join(logDir, resultFile))
	if err != nil {
		t.Fatalf("testbed: the guest ended before its tests did (qemu: %v)%s", qemuErr, console.logTail())
	}
	code, err := strconv.Atoi(string(result))
	must(t, err)
	return code
}

// boot runs the guest until it ends, and returns how qemu did.
func (t guestHost) boot(disk, logDir string, console *process) error {
	// qemu 7.2 now and then crashes as a guest with several CPUs boots.
	const tries = 3
	for try := 1; ; try++ {
		err := t.bootOnce(disk, logDir, console)
		if !hasCrashed(err) || hasStarted(logDir) || try == tries {
			return err
		}
		t.Logf("testbed: qemu has crashed before the tests began, and starts again")
	}
}

func hasCrashed(err error) bool {
	exit, ok := errors.AsType[*exec.ExitError](err)
	return ok && exit.Sys().(syscall.WaitStatus).Signal() == syscall.SIGSEGV
}

func hasStarted(logDir string) bool {
	_, err := os.Stat(filepath.Join(logDir, startedFile))
	return err == nil
}

func (t guestHost) bootOnce(disk, logDir string, console *process) error {
	qemu := qemuCommand(t, t.layout, disk, logDir, console.log).cmd()
	qemu.Stdout, qemu.Stderr = os.Stdout, os.Stderr
	// At the end of its input, qemu would disconnect the tests' output too.
	input, err := qemu.StdinPipe()
	must(t, err)
	defer input.Close()
	must(t, qemu.Start())
	// Once they have started, the tests have a time limit of their own.
	defer time.AfterFunc(bootPatience, func() {
		if !hasStarted(logDir) {
			t.Logf("testbed: the guest has not booted after %v", bootPatience)
			_ = qemu.Process.Kill() // It fails only if qemu has ended already.
		}
	}).Stop()
	if t.cutsPower {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		go cutPowerOnRequest(ctx, logDir, qemu.Process)
	}
	return qemu.Wait()
}

// makeGuestDisk returns an image with the programs of this run, and room for the nodes' state.
func makeGuestDisk(t TB, agent string, hasJournal bool, h handoff) string {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	files := map[string]string{guestBinary: self}
	for _, name := range guestTools {
		files[".tools/"+name] = tool(t, name)
	}
	for _, pkg := range guestPrograms {
		files[filepath.Base(pkg)] = Build(t, pkg)
	}
	// conda-forge's runc needs a newer libseccomp than the distribution's, and comes with one.
	runc, err := filepath.EvalSymlinks(tool(t, "bin/runc"))
	must(t, err)
	needed, _ := command("ldd", runc).output() // It fails for a static program.
	for library := range strings.FieldsSeq(needed) {
		if filepath.IsAbs(library) && filepath.Base(library) == seccompFile {
			files[seccompFile] = library
		}
	}
	if IsKubelet() {
		h.Env = append(h.Env, agentVar+"=kubelet")
	} else {
		files["nodeagent"] = agent
		h.Env = append(h.Env, agentVar+"="+guestDisk+"/nodeagent")
	}
	content, image := filepath.Join(bed.Dir, "guest"), filepath.Join(bed.Dir, "guest.ext4")
	for name, source := range files {
		target := filepath.Join(content, name)
		must(t, os.MkdirAll(filepath.Dir(target), 0o755))
		source, err := filepath.EvalSymlinks(source)
		must(t, err)
		if os.Link(source, target) != nil { // It is on another file system.
			_, err := command("cp", source, target).output()
			must(t, err)
		}
	}
	encoded, err := json.Marshal(h)
	must(t, err)
	writeFile(t, filepath.Join(content, handoffFile), encoded)
	journal := "^has_journal"
	if hasJournal {
		journal = "has_journal"
	}
	_, err = command("mkfs.ext4", "-q", "-O", journal, "-d", content, image, "8G").output()
	must(t, errors.Join(err, os.RemoveAll(content)))
	return image
}

// qemuCommand has the tests' output on its standard output.
func qemuCommand(t TB, layout layout, disk, logDir, consoleLog string) program {
	t.Helper()
	escape := strings.NewReplacer(",", ",,").Replace
	qemu := command("qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot",
		// KVM is not to be had everywhere. With a thread for each CPU, qemu 7.2 can freeze when the
		// kernel patches its own code, as it does for the first CPU quota.
		"-accel", "tcg,thread=single",
		// An AMD model would show no sibling threads.
		"-cpu", "Nehalem",
		"-kernel", tool(t, "guest/kernel"), "-initrd", tool(t, "guest/initramfs"),
		// The host may not run a virtual CPU for a long time, which the kernel must not take for a fault.
		"-append", "console=ttyS0 loglevel=4 panic=-1 no_timer_check nowatchdog tsc=reliable rcupdate.rcu_cpu_stall_suppress=1 "+
			"mitigations=off norandmaps init_on_alloc=0 cryptomgr.notests psi=1 net.ifnames=0",
		"-drive", "if=virtio,format=raw,snapshot=on,file="+escape(tool(t, "guest/root.ext4")),
		"-drive", "if=virtio,format=raw,cache=unsafe,file="+escape(disk),
		"-virtfs", "local,mount_tag=logs,security_model=none,path="+escape(logDir),
		"-netdev", "tap,id=bed,ifname=guest,script=no,downscript=no", "-device", "virtio-net-pci,netdev=bed,romfile=",
		"-device", "virtio-rng-pci",
		"-chardev", "file,id=console,path="+escape(consoleLog), "-serial", "chardev:console",
		"-chardev", "stdio,id=output,signal=off", "-device", "virtio-serial-pci", "-device", "virtserialport,chardev=output",
	)
	qemu.argv = append(qemu.argv, layout...)
	qemu.env = []string{"TMPDIR=" + bed.Dir} // for changes to the root disk
	return qemu
}
