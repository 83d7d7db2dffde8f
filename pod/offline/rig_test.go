package offline

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer/streaming"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	restwatch "k8s.io/client-go/rest/watch"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const (
	nodeName  = "node-1"
	namespace = "shop"
	password  = "open-sesame"
)

var errRefused = errors.New("connection refused")

// server answers in protobuf, as a real one does.
type server struct {
	mu sync.Mutex
	// answers are by the last part of the path, or a page's token.
	answers map[string]runtime.Object
	// fault, if set, answers in the server's place.
	fault func(*http.Request) (*http.Response, error)
	// events feeds the latest watch.
	events *restwatch.Encoder
}

func refuse(*http.Request) (*http.Response, error) { return nil, errRefused }

func swallow(request *http.Request) (*http.Response, error) {
	<-request.Context().Done()
	return nil, request.Context().Err()
}

type responder func(*http.Request) (*http.Response, error)

func proxyAnswer(code int, contentType, body string) responder {
	return func(*http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: code, Header: http.Header{"Content-Type": {contentType}}, Body: io.NopCloser(strings.NewReader(body))}, nil
	}
}

func (s *server) set(name string, answer runtime.Object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	put(&s.answers, name, answer)
}

func (s *server) setFault(fault func(*http.Request) (*http.Response, error)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fault = fault
}

func (s *server) RoundTrip(request *http.Request) (*http.Response, error) {
	name := path.Base(request.URL.Path) + request.URL.Query().Get("continue")
	s.mu.Lock()
	answer, fault := s.answers[name], s.fault
	s.mu.Unlock()
	if fault != nil {
		return fault(request)
	}
	format, _ := runtime.SerializerInfoForMediaType(scheme.Codecs.SupportedMediaTypes(), runtime.ContentTypeProtobuf)
	encoder := scheme.Codecs.WithoutConversion().EncoderForVersion(format.Serializer, schema.GroupVersions(scheme.Scheme.PrioritizedVersionsAllGroups()))
	response := &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {runtime.ContentTypeProtobuf}}}

	if request.URL.Query().Has("watch") {
		reader, writer := io.Pipe()
		frames := streaming.NewEncoder(format.StreamSerializer.NewFrameWriter(writer), format.StreamSerializer.Serializer)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.events, response.Body = restwatch.NewEncoder(frames, encoder), reader
		return response, nil
	}
	if answer == nil {
		status := apierrors.NewNotFound(schema.GroupResource{}, name).Status()
		answer, response.StatusCode = &status, http.StatusNotFound
	}
	body, err := runtime.Encode(encoder, answer)
	response.Body = io.NopCloser(bytes.NewReader(body))
	return response, err
}

// rig is a node's disk, its API server, and the latest run of its cache.
type rig struct {
	*testing.T
	server
	opts Options

	cache  *Cache
	pods   *store.Store
	client *corev1.CoreV1Client
	stop   func()
}

func withRig(t *testing.T, test func(*rig)) {
	root := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{T: t, opts: Options{RootDir: root}, stop: func() {}}
		defer func() { r.stop() }()
		r.set("settings", settings("EUR"))
		r.set("login", &v1.Secret{ObjectMeta: named("login"), Data: map[string][]byte{"password": []byte(password)}})
		r.set("token", &authenticationv1.TokenRequest{Status: authenticationv1.TokenRequestStatus{Token: "first"}})
		test(r)
	})
}

func named(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(name), ResourceVersion: "7"}
}

func settings(currency string) *v1.ConfigMap {
	return &v1.ConfigMap{ObjectMeta: named("settings"), Data: map[string]string{"currency": currency}}
}

func newPod(name string) *v1.Pod {
	from := []v1.EnvFromSource{
		{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}}},
		{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "absent"}, Optional: new(true)}},
		{SecretRef: &v1.SecretEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "login"}}},
	}
	return &v1.Pod{ObjectMeta: named(name), Spec: v1.PodSpec{
		NodeName: nodeName, RestartPolicy: v1.RestartPolicyAlways, ServiceAccountName: "default",
		Containers: []v1.Container{{Name: "main", Image: "till:latest", EnvFrom: from}},
	}}
}

func running() *v1.PodStatus {
	then := metav1.Unix(946684800, 0)
	return &v1.PodStatus{Phase: v1.PodRunning, StartTime: &then, ContainerStatuses: []v1.ContainerStatus{{
		Name: "main", ContainerID: "containerd://1", RestartCount: 3, Ready: true,
		State: v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: then}},
	}}}
}

// tryStart stops the last run, and begins one whose source has not synced.
func (r *rig) tryStart() (err error) {
	r.Helper()
	r.stop()
	api := &rest.Config{Host: "http://api/prefix", Transport: &r.server, QPS: -1, ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeProtobuf}}
	r.pods = store.New()
	r.cache, err = New(nodeName, r.pods, api, r.opts)
	check.Must(r, err)
	if err := r.cache.Load(r.Context()); err != nil {
		return err
	}
	r.client = corev1.NewForConfigOrDie(r.cache.Config())
	ctx, cancel := context.WithCancel(r.Context())
	done := make(chan error)
	go func() { done <- r.cache.Run(ctx) }()
	r.stop = sync.OnceFunc(func() {
		cancel()
		check.Must(r, <-done)
	})
	return nil
}

// sync does what the source does with the API server's list.
func (r *rig) sync(pods ...*v1.Pod) {
	listed := map[types.UID]bool{}
	for _, pod := range pods {
		listed[pod.UID] = true
	}
	r.pods.EndRecall(listed)
	for _, pod := range pods {
		r.pods.Put(nodekit.SourceAPI, pod)
	}
	r.pods.MarkSynced(nodekit.SourceAPI)
	synctest.Wait()
}

// runOnline starts a cache beside an API server, and pods.
func (r *rig) runOnline(pods ...*v1.Pod) {
	r.Helper()
	r.setFault(nil)
	check.Must(r, r.tryStart())
	r.sync(pods...)
	for _, pod := range pods {
		r.startPod(pod)
	}
	settle()
}

// startPod does what the node's parts do for a pod.
func (r *rig) startPod(pod *v1.Pod) {
	r.Helper()
	check.Equal(r, "the currency is known", r.currency() != "", true)
	_, err := r.client.ConfigMaps(namespace).Get(r.Context(), "absent", metav1.GetOptions{})
	check.Equal(r, "the optional ConfigMap is absent", apierrors.IsNotFound(err), true)
	_, err = r.client.Secrets(namespace).Get(r.Context(), "login", metav1.GetOptions{})
	check.Must(r, err)
	_, err = r.token(pod)
	check.Must(r, err)
	check.Must(r, r.cache.BeforeContainerStart(r.Context(), nodekit.StartArgs{Pod: pod, Container: &pod.Spec.Containers[0]}))
	r.pods.SetStatus(pod.UID, running())
}

// rebootOffline returns the names of the pods that are recalled.
func (r *rig) rebootOffline() (recalled []string) {
	r.Helper()
	r.setFault(refuse)
	check.Must(r, r.tryStart())
	<-r.pods.MayStart(nodekit.SourceAPI)
	synctest.Wait()
	for snapshot := range r.pods.All() {
		recalled = append(recalled, snapshot.Pod.Name)
	}
	return recalled
}

// currency is empty if the ConfigMap can't be read.
func (r *rig) currency() string {
	found, _ := r.client.ConfigMaps(namespace).Get(r.Context(), "settings", metav1.GetOptions{})
	return found.Data["currency"]
}

func (r *rig) token(pod *v1.Pod) (*authenticationv1.TokenRequest, error) {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
		ExpirationSeconds: new(int64(3607)), BoundObjectRef: &authenticationv1.BoundObjectReference{Name: pod.Name, UID: pod.UID},
	}}
	return r.client.ServiceAccounts(namespace).CreateToken(r.Context(), "default", request, metav1.CreateOptions{})
}

// follow opens a watch, and returns a function that sends an event and waits for its client to get it.
func (r *rig) follow(open func(context.Context, metav1.ListOptions) (watch.Interface, error), selector string) (send func(watch.EventType, runtime.Object), stop func()) {
	r.Helper()
	watcher, err := open(r.Context(), metav1.ListOptions{FieldSelector: selector, ResourceVersion: "7"})
	check.Must(r, err)
	r.mu.Lock()
	events := r.events
	r.mu.Unlock()
	return func(kind watch.EventType, object runtime.Object) {
		r.Helper()
		check.Must(r, events.Encode(&watch.Event{Type: kind, Object: object}))
		check.Equal(r, "the event that the client got", (<-watcher.ResultChan()).Type, kind)
	}, watcher.Stop
}

// settle lets every pause run out.
func settle() {
	time.Sleep(2 * listPause)
	synctest.Wait()
}

func (r *rig) path(name string) string { return filepath.Join(pathBelow(r.opts.RootDir), name) }

// files returns the contents of the cache's directory, by name.
func (r *rig) files() map[string]string {
	r.Helper()
	files := map[string]string{}
	entries, _ := os.ReadDir(r.path(""))
	for _, entry := range entries {
		content, err := os.ReadFile(r.path(entry.Name()))
		check.Must(r, err)
		files[entry.Name()] = string(content)
	}
	return files
}

// countingCipher leaves all as it is, and counts the writes.
type countingCipher struct {
	mu     sync.Mutex
	writes int
}

func (c *countingCipher) Seal(plaintext []byte) ([]byte, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.writes++
	return plaintext, nil
}

func (*countingCipher) Open(sealed []byte) ([]byte, error) { return sealed, nil }

// take returns the writes since the last call.
func (c *countingCipher) take() (writes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	writes, c.writes = c.writes, 0
	return writes
}
