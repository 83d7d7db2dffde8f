package objects

import (
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func newCache(t *testing.T, client Client, opts Options) *Cache {
	c, err := New(client, opts)
	check.Must(t, err)
	return c
}

// rig is a running cache and its API server.
type rig struct {
	*Cache
	t      *testing.T
	client *fake.Clientset

	mu             sync.Mutex
	listFailure    error
	watches        []*watch.RaceFreeFakeWatcher // of Secrets
	woken, changed []types.UID
}

func withRig(t *testing.T, listFailure error, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, client: fake.NewSimpleClientset(), listFailure: listFailure}
		r.client.PrependReactor("list", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
			r.mu.Lock()
			defer r.mu.Unlock()
			return r.listFailure != nil, nil, r.listFailure
		})
		r.client.PrependWatchReactor("secrets", func(action clienttesting.Action) (bool, watch.Interface, error) {
			w, err := r.client.Tracker().Watch(action.GetResource(), action.GetNamespace())
			r.locked(func() { r.watches = append(r.watches, w.(*watch.RaceFreeFakeWatcher)) })
			return true, w, err
		})
		r.Cache = newCache(t, r.client.CoreV1(), Options{Wake: func(uid types.UID) { r.locked(func() { r.woken = append(r.woken, uid) }) }})
		r.OnChange(func(uid types.UID) { r.locked(func() { r.changed = append(r.changed, uid) }) })
		go r.Run(t.Context()) //nolint:errcheck // It is always nil.
		synctest.Wait()
		test(t, r)
	})
}

func (r *rig) locked(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

func podUsing(uid types.UID, secret string) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", UID: uid}, Spec: v1.PodSpec{ImagePullSecrets: []v1.LocalObjectReference{{Name: secret}}}}
}

func (r *rig) prepare(uid types.UID, secret string) {
	check.Must(r.t, r.PreparePod(r.t.Context(), nodekit.PodArgs{Pod: podUsing(uid, secret)}))
	synctest.Wait()
}

// put creates the Secret "app", anew if it exists.
func (r *rig) put(value string, immutable bool) {
	_ = r.client.Tracker().Delete(v1.SchemeGroupVersion.WithResource("secrets"), "shop", "app")
	check.Must(r.t, r.client.Tracker().Add(&v1.Secret{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "app", ResourceVersion: value},
		Data:       map[string][]byte{"key": []byte(value)}, Immutable: &immutable,
	}))
	synctest.Wait()
}

func (r *rig) value() string {
	secret, err := r.GetSecret(r.t.Context(), "shop", "app")
	if err != nil {
		return err.Error()
	}
	return string(secret.Data["key"])
}

func (r *rig) openWatches() (open int) {
	synctest.Wait()
	r.locked(func() { open = len(slices.DeleteFunc(slices.Clone(r.watches), (*watch.RaceFreeFakeWatcher).IsStopped)) })
	return open
}

// take returns and empties a list of pods.
func (r *rig) take(pods *[]types.UID) (taken []types.UID) {
	synctest.Wait()
	r.locked(func() { taken, *pods = slices.Compact(slices.Sorted(slices.Values(*pods))), nil })
	return taken
}

func TestPodsShareOneWatch(t *testing.T) {
	withRig(t, nil, func(t *testing.T, r *rig) {
		r.put("1", false)
		r.client.ClearActions()
		r.prepare("a", "app")
		r.prepare("b", "app")
		check.Equal(t, "value", r.value(), "1")
		check.Equal(t, "pods told of the first read", r.take(&r.changed), nil)
		actions := r.client.Actions()
		check.Equal(t, "requests", len(actions), 2)
		check.Equal(t, "selector", actions[0].(clienttesting.ListAction).GetListRestrictions().Fields.String(), "metadata.name=app")

		for i, uid := range []types.UID{"a", "b"} {
			check.Must(t, r.CleanUpPod(t.Context(), nodekit.EndArgs{UID: uid}))
			check.Equal(t, "open watches", r.openWatches(), 1-i)
		}
		check.Equal(t, "what is remembered", len(r.entries)+len(r.pods), 0)
		check.Equal(t, "the value that no pod refers to", r.value(), "1")
	})
}

func TestChangesReachOnlyThePodsConcerned(t *testing.T) {
	withRig(t, nil, func(t *testing.T, r *rig) {
		r.prepare("a", "app")
		r.prepare("b", "other")
		if _, err := r.GetSecret(t.Context(), "shop", "app"); !apierrors.IsNotFound(err) {
			t.Errorf("a missing Secret gives the error %v", err)
		}
		for _, value := range []string{"1", "2"} {
			r.put(value, false)
			check.Equal(t, "value", r.value(), value)
			check.Equal(t, "pods told", r.take(&r.changed), []types.UID{"a"})
			check.Equal(t, "pods woken", r.take(&r.woken), []types.UID{"a"})
		}
		check.Must(t, r.client.CoreV1().Secrets("shop").Delete(t.Context(), "app", metav1.DeleteOptions{}))
		check.Equal(t, "pods told at once", r.take(&r.changed), nil)
		time.Sleep(deletionGrace)
		check.Equal(t, "pods told of the deletion", r.take(&r.changed), []types.UID{"a"})
		check.Equal(t, "value", r.value(), `secret "app" not found`)

		check.Must(t, r.UpdatePod(t.Context(), nodekit.PodArgs{Pod: podUsing("b", "app")}))
		r.put("3", false)
		check.Equal(t, "pods told after an update", r.take(&r.changed), []types.UID{"a", "b"})
	})
}

func TestImmutableObjectIsReadForEachNewPod(t *testing.T) {
	withRig(t, nil, func(t *testing.T, r *rig) {
		r.put("1", true)
		r.prepare("a", "app")
		check.Equal(t, "open watches", r.openWatches(), 0)
		r.put("2", true)
		check.Equal(t, "value", r.value(), "1")
		r.prepare("b", "app")
		check.Equal(t, "value for a new pod", r.value(), "2")
	})
}

func TestFailedListIsNotAMissingObject(t *testing.T) {
	withRig(t, apierrors.NewNotFound(v1.Resource("proxy"), "route"), func(t *testing.T, r *rig) {
		r.put("1", false)
		r.prepare("a", "app")
		if _, err := r.GetSecret(t.Context(), "shop", "app"); err == nil || apierrors.IsNotFound(err) {
			t.Errorf("the error is %v", err)
		}
		r.locked(func() { r.listFailure = nil })
		time.Sleep(2 * maxRetryDelay)
		check.Equal(t, "pods told", r.take(&r.changed), []types.UID{"a"})
		check.Equal(t, "value", r.value(), "1")
	})
}

func TestServices(t *testing.T) {
	withRig(t, errors.New("connection refused"), func(t *testing.T, r *rig) {
		static := podUsing("static", "")
		static.Annotations = map[string]string{nodekit.SourceAnnotation: "file"}
		began := time.Now()
		check.Must(t, r.PreparePod(t.Context(), nodekit.PodArgs{Pod: static}))
		check.Equal(t, "a static pod's wait for the API server", time.Since(began), 0)
		if _, err := r.ListServices(t.Context(), "shop"); err == nil {
			t.Error("Services that were never read pass for none")
		}

		add := func(namespace, name, ip string) {
			check.Must(t, r.client.Tracker().Add(&v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: v1.ServiceSpec{ClusterIP: ip}}))
		}
		listed := func() (names []string) {
			synctest.Wait()
			services, err := r.ListServices(t.Context(), "shop")
			check.Must(t, err)
			for _, service := range services {
				names = append(names, service.Name)
			}
			return names
		}
		add("shop", "first", "10.96.0.2")
		add("shop", "headless", v1.ClusterIPNone)
		add("other", "elsewhere", "10.96.0.3")
		r.locked(func() { r.listFailure = nil })
		time.Sleep(2 * maxRetryDelay)
		check.Equal(t, "pods woken", r.take(&r.woken), []types.UID{"static"})
		check.Equal(t, "Services", listed(), []string{"first"})

		add("shop", "second", "10.96.0.4")
		check.Must(t, r.client.CoreV1().Services("shop").Delete(t.Context(), "first", metav1.DeleteOptions{}))
		check.Equal(t, "Services", listed(), []string{"second"})
	})
}

func TestReferences(t *testing.T) {
	ref := func(name string) v1.LocalObjectReference { return v1.LocalObjectReference{Name: name} }
	pod := podUsing("a", "1")
	pod.Spec.InitContainers = []v1.Container{{EnvFrom: []v1.EnvFromSource{
		{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: ref("1")}}, {SecretRef: &v1.SecretEnvSource{LocalObjectReference: ref("2")}},
	}}}
	pod.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon{Env: []v1.EnvVar{
		{ValueFrom: &v1.EnvVarSource{ConfigMapKeyRef: &v1.ConfigMapKeySelector{LocalObjectReference: ref("2")}}},
		{ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: ref("3")}}},
	}}}}
	pod.Spec.Volumes = []v1.Volume{
		{VolumeSource: v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: ref("3")}}},
		{VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "4"}}},
		{VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
			{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: ref("4")}}, {Secret: &v1.SecretProjection{LocalObjectReference: ref("5")}},
		}}}},
	}
	var got []string
	for found := range referencesOf(pod) {
		got = append(got, string(found.kind[0])+found.name)
	}
	slices.Sort(got)
	check.Equal(t, "references", strings.Join(got, " "), "c1 c2 c3 c4 s1 s2 s3 s4 s5")
}

func TestNoAPIServer(t *testing.T) {
	c := newCache(t, nil, Options{})
	check.Must(t, c.PreparePod(t.Context(), nodekit.PodArgs{Pod: podUsing("a", "app")}))
	_, err := c.ListServices(t.Context(), "shop")
	check.Must(t, err)
	if _, err := c.GetConfigMap(t.Context(), "shop", "app"); err == nil || apierrors.IsNotFound(err) || !strings.Contains(err.Error(), "no API server") {
		t.Errorf("the error is %v", err)
	}
}

func TestRuntimeClasses(t *testing.T) {
	client := fake.NewSimpleClientset(&nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{Name: "isolated"}, Handler: "kata"})
	handler := func(hook *Cache, class string) string {
		args := nodekit.SandboxArgs{Pod: &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: types.UID(class)}, Spec: v1.PodSpec{RuntimeClassName: &class}}, Options: &nodekit.SandboxOptions{}}
		if err := hook.ConfigureSandbox(t.Context(), args); err != nil {
			return err.Error()
		}
		return args.Options.RuntimeHandler
	}
	hook, standalone := newCache(t, nil, Options{RuntimeClasses: client.NodeV1()}), newCache(t, nil, Options{})
	check.Equal(t, "a known class", handler(hook, "isolated"), "kata")
	check.Equal(t, "an unknown class", handler(hook, "absent"), `spec.runtimeClassName "absent": runtimeclasses.node.k8s.io "absent" not found`)
	check.Equal(t, "no class", handler(standalone, ""), "")
	check.Equal(t, "no API server", handler(standalone, "isolated"), `spec.runtimeClassName "isolated": this node has no source of RuntimeClasses`)
}

func TestPodKeepsItsHandlerWhileItsClassCannotBeRead(t *testing.T) {
	class := &nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{Name: "isolated"}, Handler: "kata"}
	client := fake.NewSimpleClientset()
	var failure error
	client.PrependReactor("get", "*", func(clienttesting.Action) (bool, runtime.Object, error) { return true, class, failure })
	hook := newCache(t, nil, Options{RuntimeClasses: client.NodeV1()})
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "1"}, Spec: v1.PodSpec{RuntimeClassName: &class.Name}}
	handler := func() string {
		args := nodekit.SandboxArgs{Pod: pod, Options: &nodekit.SandboxOptions{}}
		if err := hook.ConfigureSandbox(t.Context(), args); err != nil {
			return "none"
		}
		return args.Options.RuntimeHandler
	}

	// An adopted pod's sandbox is not configured until a container restarts.
	check.Must(t, hook.PreparePod(t.Context(), nodekit.PodArgs{Pod: pod}))
	failure = errors.New("connection refused")
	check.Equal(t, "in an outage", handler(), "kata")
	class.Handler, failure = "gvisor", nil
	check.Equal(t, "once the class was made anew", handler(), "gvisor")
	failure = apierrors.NewNotFound(nodev1.Resource("runtimeclasses"), class.Name)
	check.Equal(t, "once the class is gone", handler(), "gvisor")

	check.Must(t, hook.CleanUpPod(t.Context(), nodekit.EndArgs{UID: pod.UID}))
	check.Equal(t, "for the next pod", handler(), "none")
}

func TestOnlyANewKeyWakesAPod(t *testing.T) {
	withRig(t, nil, func(t *testing.T, r *rig) {
		r.put("1", false)
		r.prepare("a", "app")
		update := func(edit func(*v1.Secret)) (told, woken int) {
			secrets := r.client.CoreV1().Secrets("shop")
			secret, err := secrets.Get(t.Context(), "app", metav1.GetOptions{})
			check.Must(t, err)
			edit(secret)
			_, err = secrets.Update(t.Context(), secret, metav1.UpdateOptions{})
			check.Must(t, err)
			return len(r.take(&r.changed)), len(r.take(&r.woken))
		}
		r.take(&r.woken)
		for _, c := range []struct {
			edit func(*v1.Secret)
			want [2]int
		}{
			{func(s *v1.Secret) { s.Annotations = map[string]string{"a": "1"} }, [2]int{0, 0}},
			{func(s *v1.Secret) { s.Data["key"] = []byte("2") }, [2]int{1, 0}},
			{func(s *v1.Secret) { s.Data["other"] = nil }, [2]int{1, 1}},
		} {
			told, woken := update(c.edit)
			check.Equal(t, "pods told and woken", [2]int{told, woken}, c.want)
		}
	})
}
