package testbed

import (
	"context"
	"debug/elf"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// hostSetup runs in a host's new namespaces. Nothing is written until the directory that takes it is covered.
const hostSetup = `
mount -t tmpfs tmpfs /var/lib
mount -t tmpfs tmpfs /var/log
for dir in /etc /usr; do
	layers=/var/lib/overlay$dir
	mkdir -p $layers/upper $layers/work
	mount -t overlay overlay -o lowerdir=$dir,upperdir=$layers/upper,workdir=$layers/work $dir
done
mount --make-rshared /

rm -rf /etc/kubernetes /etc/hosts /etc/resolv.conf
printf '127.0.0.1 localhost\n%s %s\n' "$IP" "$NAME" >/etc/hosts
: >/etc/resolv.conf
echo "$NAME" >/proc/sys/kernel/hostname
echo 1 >/proc/sys/net/ipv4/ip_forward
touch "$READY"
exec sleep infinity
`

// Host is a machine with a runtime and no agent, for installers that write to fixed paths. It has its
// own host name, an empty /var/lib and /var/log, and an /etc and /usr whose changes only it sees.
type Host struct {
	// Name is its host name.
	Name string
	// IP is its address.
	IP string
	// LogDir is kept if the test fails.
	LogDir string
	// Runtime is its containerd, which sees the same files. It must not be restarted.
	Runtime *Runtime

	holder *process // keeps the namespaces alive
}

// NewHost starts a host. It goes when the test ends, with every process on it.
func NewHost(t TB) *Host {
	t.Helper()
	m := newMachine(t, false)
	h := &Host{Name: m.name, IP: m.ip, LogDir: m.LogDir, Runtime: newRuntime(t, m, "", NetworkReady)}
	h.Runtime.Stop(t)

	ready := filepath.Join(m.Dir, "ready")
	setup := command("unshare", "--mount", "--uts", "--propagation=private", "sh", "-euc", hostSetup)
	setup.env = []string{"NAME=" + h.Name, "IP=" + h.IP, "READY=" + ready}
	h.holder = m.inside(setup).start(t, filepath.Join(m.LogDir, "host.log"))
	eventually(t, "the mounts of "+h.Name, h.holder, func(context.Context) error {
		_, err := os.Stat(ready)
		return err
	})

	binary := tool(t, containerdDirs[h.Runtime.Version]+"/containerd")
	containerd := h.command(binary, "--config", h.Runtime.configFile())
	containerd.env = []string{"PATH=" + filepath.Dir(binary) + ":" + filepath.Dir(tool(t, "bin/runc")) + ":" + hostPath}
	h.Runtime.process.Store(containerd.start(t, filepath.Join(m.LogDir, "containerd.log")))
	eventually(t, "containerd to answer", h.Runtime.process.Load(), func(ctx context.Context) error {
		_, err := h.Runtime.CRI.Status(ctx, &runtimeapi.StatusRequest{})
		return err
	})
	return h
}

const hostPath = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

func (h *Host) command(argv ...string) program {
	enter := []string{"nsenter", "--target=" + strconv.Itoa(h.holder.cmd.Process.Pid), "--mount", "--uts", "--net", "--"}
	p := command(append(enter, argv...)...)
	p.env = []string{"PATH=" + hostPath, "HOME=/var/lib/home"}
	return p
}

// Command runs a program on the host, for as long as it takes, and returns its standard output.
func (h *Host) Command(argv ...string) (string, error) {
	p := h.command(argv...)
	p.unhurried = true
	return p.output()
}

// WriteFile writes a file, which must be in one of the directories that the host has to itself.
func (h *Host) WriteFile(t TB, path string, file File) {
	t.Helper()
	mode := "644"
	if file.Executable {
		mode = "755"
	}
	install := h.command("install", "-D", "--mode="+mode, "/dev/stdin", path)
	install.stdin = file.Content
	_, err := install.output()
	must(t, err)
}

// Program returns the path of one of the bed's programs, such as "etcd".
func Program(t TB, name string) string {
	t.Helper()
	return tool(t, "bin/"+name)
}

// ProgramImage describes an image with one of the bed's programs in /bin.
func ProgramImage(t TB, image, name string) Image {
	t.Helper()
	read := func(path string) File {
		content, err := os.ReadFile(path)
		must(t, err)
		return File{Content: string(content), Executable: true}
	}
	binary := read(Program(t, name))
	files := map[string]File{"/bin/" + name: binary}

	// A position-independent Go program needs the dynamic loader, though no library.
	parsed, err := elf.NewFile(strings.NewReader(binary.Content))
	must(t, err)
	for _, segment := range parsed.Progs {
		if segment.Type == elf.PT_INTERP {
			path, err := io.ReadAll(segment.Open())
			must(t, err)
			loader, _, _ := strings.Cut(string(path), "\x00")
			files[loader] = read(loader)
		}
	}
	return Image{Name: image, Files: files}
}
