package env

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1listers "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/expand"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("the error is %v, want one with %q", err, part)
	}
}

func addresses(texts ...string) (all []netip.Addr) {
	for _, text := range texts {
		all = append(all, netip.MustParseAddr(text))
	}
	return all
}

func newPod() *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: "1"}, Spec: v1.PodSpec{Containers: []v1.Container{{Name: "main"}}}}
}

func indexOf[T any](t *testing.T, objects ...T) cache.Indexer {
	index := cache.NewIndexer(cache.MetaNamespaceKeyFunc, cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc})
	for _, object := range objects {
		check.Must(t, index.Add(object))
	}
	return index
}

func newListers(t *testing.T, services ...*v1.Service) Listers {
	meta := metav1.ObjectMeta{Namespace: "shop", Name: "app"}
	return Listers{
		ConfigMaps: corev1listers.NewConfigMapLister(indexOf(t, &v1.ConfigMap{ObjectMeta: meta, Data: map[string]string{"B": "config", "A": "$(B)"}})),
		Secrets:    corev1listers.NewSecretLister(indexOf(t, &v1.Secret{ObjectMeta: meta, Data: map[string][]byte{"B": []byte("hunter2")}})),
		Services:   corev1listers.NewServiceLister(indexOf(t, services...)),
	}
}

func field(name, path string) v1.EnvVar {
	return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: path}}}
}

func secretKey(name, object, key string, optional bool) v1.EnvVar {
	selector := &v1.SecretKeySelector{LocalObjectReference: v1.LocalObjectReference{Name: object}, Key: key, Optional: &optional}
	return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{SecretKeyRef: selector}}
}

func lines(variables []nodekit.EnvVar) (all []string) {
	for _, variable := range variables {
		all = append(all, variable.Name+"="+variable.Value)
	}
	return all
}

func TestLaterDefinitionsWinAndSeeEarlierOnes(t *testing.T) {
	app, absent := v1.LocalObjectReference{Name: "app"}, v1.LocalObjectReference{Name: "absent"}
	process, err := Resolve(t.Context(), newPod(), &v1.Container{
		EnvFrom: []v1.EnvFromSource{
			{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: app}},
			{SecretRef: &v1.SecretEnvSource{LocalObjectReference: app}, Prefix: "S_"},
			{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: absent, Optional: new(true)}},
		},
		Env: []v1.EnvVar{
			{Name: "B", Value: "$(B)+$(C)"}, {Name: "C", Value: "c"},
			secretKey("C", "app", "absent", true), secretKey("D", "absent", "B", true), secretKey("E", "app", "B", false),
		},
		Command: []string{"$(A)"}, Args: []string{"$(C)", "$(D)"},
	}, Inputs{Objects: newListers(t)})
	check.Must(t, err)
	check.Equal(t, "variables", lines(process.Env), []string{"A=$(B)", "B=config+$(C)", "S_B=hunter2", "C=c", "E=hunter2"})
	check.Equal(t, "command line", append(process.Command, process.Args...), []string{"$(B)", "c", "$(D)"})
}

func TestVariablesAwaitAnAddress(t *testing.T) {
	pod, container := newPod(), &v1.Container{Env: []v1.EnvVar{
		field("POD", "status.podIP"), field("PODS", "status.podIPs"), field("HOST", "status.hostIP"),
		{Name: "URL", Value: "http://$(POD)"}, {Name: "ESCAPED", Value: "$$(POD)"}, field("FIXED", "status.podIP"), {Name: "FIXED", Value: "no"},
	}}
	inputs := Inputs{HostIPs: addresses("192.0.2.1")}
	process, err := Resolve(t.Context(), pod, container, inputs)
	check.Must(t, err)
	check.Equal(t, "what waits", process.AwaitingIP, []string{"POD", "PODS", "URL"})
	check.Equal(t, "variables", lines(process.Env), []string{"HOST=192.0.2.1", "ESCAPED=$(POD)", "FIXED=no"})

	pod.Spec.HostNetwork = true
	process, err = Resolve(t.Context(), pod, container, inputs)
	check.Must(t, err)
	check.Equal(t, "on the host's network", lines(process.Env)[0], "POD=192.0.2.1")

	inputs.PodIPs = addresses("fd00::7", "10.0.0.7")
	process, err = Resolve(t.Context(), newPod(), container, inputs)
	check.Must(t, err)
	check.Equal(t, "with two families", lines(process.Env)[:2], []string{"POD=fd00::7", "PODS=fd00::7,10.0.0.7"})
}

func TestServiceVariables(t *testing.T) {
	service := func(namespace, name, ip string, ports ...v1.ServicePort) *v1.Service {
		return &v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: v1.ServiceSpec{ClusterIP: ip, Ports: ports}}
	}
	inputs := Inputs{Objects: newListers(t,
		service("default", "kubernetes", "10.96.0.1"), service("default", "other", "10.96.0.2"),
		service("shop", "headless", "None"), service("shop", "my-db", "fd00::5", v1.ServicePort{Name: "sql-tls", Port: 5432}),
	)}
	pod := newPod()
	process, err := Resolve(t.Context(), pod, &v1.Container{}, inputs)
	check.Must(t, err)
	check.Equal(t, "variables", lines(process.Env), []string{
		"KUBERNETES_SERVICE_HOST=10.96.0.1",
		"MY_DB_PORT=tcp://[fd00::5]:5432", "MY_DB_PORT_5432_TCP=tcp://[fd00::5]:5432",
		"MY_DB_PORT_5432_TCP_ADDR=fd00::5", "MY_DB_PORT_5432_TCP_PORT=5432", "MY_DB_PORT_5432_TCP_PROTO=tcp",
		"MY_DB_SERVICE_HOST=fd00::5", "MY_DB_SERVICE_PORT=5432", "MY_DB_SERVICE_PORT_SQL_TLS=5432",
	})

	pod.Spec.EnableServiceLinks = new(false)
	process, err = Resolve(t.Context(), pod, &v1.Container{}, inputs)
	check.Must(t, err)
	check.Equal(t, "variables without links", lines(process.Env), []string{"KUBERNETES_SERVICE_HOST=10.96.0.1"})
}

// noServices has yet to hear from the API server.
type noServices struct{ Listers }

func (noServices) ListServices(context.Context, string) ([]*v1.Service, error) {
	return nil, errors.New("not read yet")
}

func TestOnlyStaticPodsStartWithoutServices(t *testing.T) {
	pod := newPod()
	_, err := Resolve(t.Context(), pod, &v1.Container{}, Inputs{Objects: noServices{}})
	wantError(t, err, "not read yet")

	pod.Annotations = map[string]string{nodekit.SourceAnnotation: "file"}
	_, err = Resolve(t.Context(), pod, &v1.Container{}, Inputs{Objects: noServices{}})
	check.Must(t, err)
}

func TestErrorsNameTheVariableAndHoldNoValue(t *testing.T) {
	for want, variable := range map[string]v1.EnvVar{
		`secret "absent" not found (env "X")`:                    secretKey("X", "absent", "B", false),
		`couldn't find key C in Secret shop/app (env "X")`:       secretKey("X", "app", "C", false),
		`fieldRef.fieldPath "spec" is not supported (env "X")`:   field("X", "spec"),
		`valueFrom.fileKeyRef is not supported (env "X")`:        {Name: "X", ValueFrom: &v1.EnvVarSource{FileKeyRef: &v1.FileKeySelector{}}},
		`the value of "X" has a NUL byte (env "X")`:              {Name: "X", Value: "$(KEY)\x00"},
		`"X=Y" can't be the name of a variable (env "X=Y")`:      {Name: "X=Y", Value: "$(KEY)"},
		`valueFrom has no source that this node knows (env "X")`: {Name: "X", ValueFrom: &v1.EnvVarSource{}},
	} {
		container := &v1.Container{Env: []v1.EnvVar{secretKey("KEY", "app", "B", false), variable}}
		_, err := Resolve(t.Context(), newPod(), container, Inputs{Objects: newListers(t)})
		check.Equal(t, "error", fmt.Sprint(err), want)
	}
}

func TestUnreadableObjectIsNotAMissingOne(t *testing.T) {
	_, err := Resolve(t.Context(), newPod(), &v1.Container{Env: []v1.EnvVar{secretKey("X", "app", "B", true)}}, Inputs{})
	wantError(t, err, "no source of Secrets")
}

func TestDoublingIsCutShort(t *testing.T) {
	container := &v1.Container{Env: []v1.EnvVar{{Name: "X", Value: "x"}}}
	for range 100 {
		container.Env = append(container.Env, v1.EnvVar{Name: "X", Value: "$(X)$(X)"})
	}
	if _, err := Resolve(t.Context(), newPod(), container, Inputs{}); !errors.Is(err, expand.ErrTooLarge) {
		t.Errorf("the error is %v", err)
	}

	// No argument is too large, but all together are.
	container.Env, container.Args = container.Env[:21], strings.Fields(strings.Repeat("$(X) ", 100))
	if _, err := Resolve(t.Context(), newPod(), container, Inputs{}); !errors.Is(err, expand.ErrTooLarge) {
		t.Errorf("the error is %v", err)
	}
}
