package volume

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const uid types.UID = "1"

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("the error is %v, want one with %q", err, part)
	}
}

func write(t *testing.T, path, content string) {
	t.Helper()
	check.Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check.Must(t, os.WriteFile(path, []byte(content), 0o644))
}

// read returns a file's content, or the error.
func read(elements ...string) string {
	content, err := os.ReadFile(filepath.Join(elements...))
	if err != nil {
		return withoutPath(err).Error()
	}
	return string(content)
}

func names(t *testing.T, dir string) (all []string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	check.Must(t, err)
	for _, entry := range entries {
		all = append(all, entry.Name())
	}
	return all
}

func modeOf(t *testing.T, elements ...string) fs.FileMode {
	t.Helper()
	info, err := os.Stat(filepath.Join(elements...))
	check.Must(t, err)
	return info.Mode() &^ fs.ModeDir
}

// podWith returns a pod whose one container mounts volumes v0, v1 and so on.
func podWith(sources ...v1.VolumeSource) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: uid}, Spec: v1.PodSpec{Containers: []v1.Container{{Name: "main"}}}}
	for i, source := range sources {
		name := fmt.Sprint("v", i)
		pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
		pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/" + name})
	}
	return pod
}

var (
	diskVolume      = v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}
	configMapVolume = v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: "app"}}}
	secretVolume    = v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "app"}}
	csiVolume       = v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: "disk"}}
	claimVolume     = v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}}
	tokenVolume     = projected(v1.VolumeProjection{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token"}})
)

func projected(sources ...v1.VolumeProjection) v1.VolumeSource {
	return v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: sources}}
}

// rig is a running manager that mounts no tmpfs, and everything around it. Each
// ConfigMap, Secret and token holds value, under the name "key".
type rig struct {
	*Manager
	t *testing.T

	mu        sync.Mutex
	value     string // If it is empty, there are no objects.
	listeners []func(types.UID)
	forgotten []types.UID
	events    []string
	memory    map[string]memoryFS // by volume
}

func newRig(t *testing.T, options Options) *rig {
	t.Helper()
	r := &rig{t: t, value: "first", memory: map[string]memoryFS{}}
	if options.RootDir == "" {
		options.RootDir = t.TempDir()
	}
	options.Objects, options.Tokens, options.Recorder = r, r, r
	var err error
	r.Manager, err = New(options)
	check.Must(t, err)
	r.mountMemory = func(dir string, fs memoryFS) error {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.memory[filepath.Base(dir)] = fs
		return nil
	}
	var running sync.WaitGroup
	running.Go(func() { _ = r.Run(t.Context()) })
	t.Cleanup(running.Wait)
	return r
}

func (r *rig) prepare(pod *v1.Pod) error {
	return r.PreparePod(r.t.Context(), nodekit.PodArgs{Pod: pod})
}

func (r *rig) cleanUp() error { return r.CleanUpPod(r.t.Context(), nodekit.EndArgs{UID: uid}) }

func (r *rig) configure(pod *v1.Pod, env ...nodekit.EnvVar) ([]nodekit.Mount, error) {
	args := nodekit.ContainerArgs{Pod: pod, Container: &pod.Spec.Containers[0], Options: &nodekit.ContainerOptions{Env: env}}
	err := r.ConfigureContainer(r.t.Context(), args)
	return args.Options.Mounts, err
}

func (r *rig) start(pod *v1.Pod) []nodekit.Mount {
	r.t.Helper()
	check.Must(r.t, r.prepare(pod))
	mounts, err := r.configure(pod)
	check.Must(r.t, err)
	return mounts
}

func (r *rig) path(below string) string {
	return filepath.Join(r.opts.RootDir, "pods", string(uid), below)
}

// set changes the value. A change that is not announced stands for the end of an outage.
func (r *rig) set(value string, announce bool) {
	r.mu.Lock()
	r.value = value
	r.mu.Unlock()
	if announce {
		r.listeners[0](uid)
	}
}

func (r *rig) get(kind string) (string, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.value == "" {
		return "", apierrors.NewNotFound(v1.Resource(kind), "app")
	}
	return r.value, nil
}

func (r *rig) GetConfigMap(context.Context, string, string) (*v1.ConfigMap, error) {
	value, err := r.get("configmap")
	return &v1.ConfigMap{Data: map[string]string{"key": value}}, err
}

func (r *rig) GetSecret(context.Context, string, string) (*v1.Secret, error) {
	value, err := r.get("secret")
	return &v1.Secret{Data: map[string][]byte{"key": []byte(value)}}, err
}

func (r *rig) Token(context.Context, *v1.Pod, *v1.ServiceAccountTokenProjection) (string, error) {
	return r.get("serviceaccount")
}

func (r *rig) OnChange(listener func(types.UID)) { r.listeners = append(r.listeners, listener) }

func (r *rig) Forget(pod types.UID) { r.forgotten = append(r.forgotten, pod) }

func (r *rig) Event(_ runtime.Object, _, reason, message string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, reason+": "+message)
}
