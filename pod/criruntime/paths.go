package criruntime

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit/internal/exactmode"
	"github.com/nodekit/nodekit/internal/poddir"
)

// podPaths are where a pod's files are, in the kubelet's layout. The zero value
// is a pod whose files are unknown.
type podPaths struct {
	uid      types.UID
	logs     string // <pod logs>/<namespace>_<name>_<uid>
	messages string // <root>/pods/<uid>/containers
	// linkPrefix begins the path of each log link: <links>/<name>_<namespace>_
	linkPrefix string
}

func (r *Runtime) pathsOf(pod *v1.Pod) (podPaths, error) {
	paths := r.paths(pod.Namespace, pod.Name, string(pod.UID))
	if paths == (podPaths{}) {
		return paths, fmt.Errorf("the namespace %q, name %q and UID %q can't all be file names", pod.Namespace, pod.Name, pod.UID)
	}
	return paths, nil
}

func (r *Runtime) pathsOfLabels(labels map[string]string) podPaths {
	return r.paths(labels[kubelettypes.KubernetesPodNamespaceLabel], labels[kubelettypes.KubernetesPodNameLabel], labels[kubelettypes.KubernetesPodUIDLabel])
}

// pathsOfLogs returns the paths of the pod whose log directory has that name.
func (r *Runtime) pathsOfLogs(dirName string) (paths podPaths, ok bool) {
	if parts := strings.SplitN(dirName, "_", 3); len(parts) == 3 {
		paths = r.paths(parts[0], parts[1], parts[2])
	}
	return paths, paths != podPaths{}
}

func (r *Runtime) paths(namespace, name, uid string) podPaths {
	if !isFileName(namespace) || !isFileName(name) || !isFileName(uid) {
		return podPaths{}
	}
	return podPaths{
		uid:        types.UID(uid),
		logs:       filepath.Join(r.opts.PodLogsDir, poddir.LogsName(namespace, name, types.UID(uid))),
		messages:   filepath.Join(r.opts.RootDir, "pods", uid, "containers"),
		linkPrefix: filepath.Join(r.opts.LogLinksDir, name+"_"+namespace+"_"),
	}
}

const maxFileName = 255

func isFileName(s string) bool {
	return s != "" && s != "." && s != ".." && !strings.ContainsAny(s, "/\x00")
}

// instancePaths are where the files of one instance of a container are.
type instancePaths struct {
	pod          podPaths
	container    string
	restartCount int32
}

func (p podPaths) instance(container string, restartCount int32) (instancePaths, bool) {
	return instancePaths{p, container, restartCount}, p != (podPaths{}) && isFileName(container)
}

func (p instancePaths) logDir() string { return filepath.Join(p.pod.logs, p.container) }

func (p instancePaths) relativeLog() string {
	return filepath.Join(p.container, fmt.Sprintf("%d.log", p.restartCount))
}

func (p instancePaths) log() string { return filepath.Join(p.pod.logs, p.relativeLog()) }

func (p instancePaths) message() string {
	return filepath.Join(p.pod.messages, p.container, strconv.Itoa(int(p.restartCount)))
}

// loggedInstances counts the instances that the log files show, which outlive a
// runtime that lost its state.
func (p instancePaths) loggedInstances() int32 {
	entries, _ := os.ReadDir(p.logDir()) // No directory, no instances.
	var count int32
	for _, entry := range entries {
		number, _, isLog := strings.Cut(entry.Name(), ".log")
		if n, err := strconv.ParseUint(number, 10, 30); isLog && err == nil {
			count = max(count, int32(n)+1)
		}
	}
	return count
}

// logLink is a symbolic link by which log shippers find a log.
type logLink struct {
	path, target string
}

func (p instancePaths) link(containerID string) logLink {
	const extension = ".log"
	dir, name := filepath.Split(p.pod.linkPrefix + p.container + "-" + filepath.Base(containerID))
	return logLink{path: dir + name[:min(len(name), maxFileName-len(extension))] + extension, target: p.log()}
}

func (l logLink) make() error {
	if err := exactmode.MkdirAll(filepath.Dir(l.path), 0o755); err != nil {
		return err
	}
	_ = os.Remove(l.path) // A name that was cut short is the same for each instance.
	return os.Symlink(l.target, l.path)
}

// remove leaves a link that has come to lead elsewhere.
func (l logLink) remove() error {
	if target, _ := os.Readlink(l.path); target != l.target {
		return nil
	}
	return os.RemoveAll(l.path)
}
