package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"go.uber.org/goleak"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const web = "registry.test/team/web:1"

// rig is a manager on a fake runtime, and all that it has said.
type rig struct {
	*Manager
	t       *testing.T
	ctx     context.Context
	runtime *critest.Runtime

	mu     sync.Mutex
	events []string // "Reason: message"
	log    strings.Builder
	pulls  []*runtimeapi.PullImageRequest
}

func newRig(t *testing.T, options Options) *rig {
	r := &rig{t: t, runtime: critest.Start(critest.Options{})}
	t.Cleanup(r.runtime.Close)
	r.ctx = logr.NewContext(t.Context(), funcr.New(func(_, line string) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.log.WriteString(line + "\n")
	}, funcr.Options{Verbosity: 10}))
	critest.Before(r.runtime, func(_ context.Context, request *runtimeapi.PullImageRequest) error {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.pulls = append(r.pulls, request)
		return nil
	})
	r.restart(options)
	return r
}

// restart replaces the manager, as if the agent had been killed.
func (r *rig) restart(options Options) {
	options.Recorder = r
	var err error
	r.Manager, err = New("node", r.runtime.Client(), options)
	check.Must(r.t, err)
}

// withRig runs a test on a fake clock.
func withRig(t *testing.T, options Options, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) { test(t, newRig(t, options)) })
}

func (r *rig) Event(_ runtime.Object, _, reason, message string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, reason+": "+message)
}

func (r *rig) reasons() (reasons []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, event := range r.events {
		reason, _, _ := strings.Cut(event, ":")
		reasons = append(reasons, reason)
	}
	return reasons
}

// said returns the events and the log.
func (r *rig) said() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return strings.Join(r.events, "\n") + "\n" + r.log.String()
}

// takePulls returns the pulls since it was last called.
func (r *rig) takePulls() []*runtimeapi.PullImageRequest {
	r.mu.Lock()
	defer r.mu.Unlock()
	pulls := r.pulls
	r.pulls = nil
	return pulls
}

// takeUsers is takePulls for the user names alone.
func (r *rig) takeUsers() (users []string) {
	for _, pull := range r.takePulls() {
		users = append(users, pull.GetAuth().GetUsername())
	}
	return users
}

func (r *rig) run() {
	done, manager := make(chan error), r.Manager
	go func() { done <- manager.Run(r.ctx) }()
	r.t.Cleanup(func() { check.Must(r.t, <-done) })
	synctest.Wait()
}

func newPod(name string, secrets ...string) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, UID: types.UID(name)}}
	for _, secret := range secrets {
		pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, v1.LocalObjectReference{Name: secret})
	}
	return pod
}

// configure does what the lifecycle does before it creates a container.
func (r *rig) configure(ctx context.Context, pod *v1.Pod, image string, policy v1.PullPolicy) (nodekit.Image, error) {
	var options nodekit.ContainerOptions
	err := r.ConfigureContainer(ctx, nodekit.ContainerArgs{
		Pod: pod, Container: &v1.Container{Name: "main", Image: image, ImagePullPolicy: policy}, Options: &options,
	})
	return options.Image, err
}

func (r *rig) pull(pod *v1.Pod, image string) error {
	_, err := r.configure(r.ctx, pod, image, v1.PullAlways)
	return err
}

// begin asks for an image that is absent, and lets its pull come as far as it can.
func (r *rig) begin(ctx context.Context, pod *v1.Pod, image string) <-chan error {
	result := make(chan error, 1)
	go func() {
		_, err := r.configure(ctx, pod, image, v1.PullIfNotPresent)
		result <- err
	}()
	synctest.Wait()
	return result
}

func (r *rig) failPulls(message string) (mend func()) {
	return critest.Before(r.runtime, func(context.Context, *runtimeapi.PullImageRequest) error { return errors.New(message) })
}

// gate lets one call through for each value sent, and all once it is closed.
type gate chan struct{}

func (g gate) pass(ctx context.Context) error {
	select {
	case <-g:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (r *rig) gatePulls() gate {
	g := make(gate)
	critest.Before(r.runtime, func(ctx context.Context, _ *runtimeapi.PullImageRequest) error { return g.pass(ctx) })
	return g
}

// addImage adds registry.test/NAME:1, whose ID is sha256:NAME.
func (r *rig) addImage(name string, size uint64) *runtimeapi.Image {
	image := &runtimeapi.Image{Id: "sha256:" + name, RepoTags: []string{tagOf(name)}, Size: size}
	r.runtime.AddImage(image)
	return image
}

func tagOf(name string) string { return "registry.test/" + name + ":1" }

// images returns the names that addImage was given, of the images that are left.
func (r *rig) images() (names []string) {
	for image, err := range r.client.Images(r.ctx, nil) {
		check.Must(r.t, err)
		names = append(names, strings.TrimPrefix(image.GetId(), "sha256:"))
	}
	slices.Sort(names)
	return names
}

// secrets are Docker configs by name.
type secrets map[string]string

func (s secrets) GetSecret(_ context.Context, _, name string) (*v1.Secret, error) {
	config, ok := s[name]
	switch {
	case !ok:
		return nil, errors.New("not found")
	case name == "legacy":
		return &v1.Secret{Type: v1.SecretTypeDockercfg, Data: map[string][]byte{v1.DockerConfigKey: []byte(config)}}, nil
	case name == "opaque":
		return &v1.Secret{Type: v1.SecretTypeOpaque, Data: map[string][]byte{v1.DockerConfigJsonKey: []byte(config)}}, nil
	default:
		return &v1.Secret{Type: v1.SecretTypeDockerConfigJson, Data: map[string][]byte{v1.DockerConfigJsonKey: []byte(config)}}, nil
	}
}

// login is a config.json for registry.test.
func login(user string) string {
	return fmt.Sprintf(`{"auths": {"registry.test": {"username": %q, "password": "password-of-%s"}}}`, user, user)
}

func waitOf(t *testing.T, err error) *nodekit.WaitError {
	t.Helper()
	wait, ok := errors.AsType[*nodekit.WaitError](err)
	if !ok {
		t.Fatalf("got %v, want a WaitError", err)
	}
	return wait
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func contains(t *testing.T, text any, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if got := fmt.Sprint(text); !strings.Contains(got, want) {
			t.Errorf("%q is missing from: %s", want, got)
		}
	}
}

func lacks(t *testing.T, text string, secrets ...string) {
	t.Helper()
	for _, secret := range secrets {
		if strings.Contains(text, secret) {
			t.Errorf("%q is given away in: %s", secret, text)
		}
	}
}

func writeFile(t *testing.T, dir, name, content string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	check.Must(t, os.WriteFile(path, []byte(content), 0o700))
	return path
}
