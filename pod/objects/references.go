package objects

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit/internal/podspec"
)

// kind is spelled as in the kubelet's messages.
type kind string

const (
	configMaps kind = "configmap"
	secrets    kind = "secret"
)

// reference names a ConfigMap or a Secret.
type reference struct {
	kind            kind
	namespace, name string
}

func (r reference) String() string { return fmt.Sprintf("%s %q", r.kind, r.namespace+"/"+r.name) }

func (r reference) get(ctx context.Context, client Client) (runtime.Object, error) {
	if r.kind == secrets {
		return client.Secrets(r.namespace).Get(ctx, r.name, metav1.GetOptions{})
	}
	return client.ConfigMaps(r.namespace).Get(ctx, r.name, metav1.GetOptions{})
}

func (r reference) feed(client Client) feed {
	selector := fields.OneTermEqualSelector(metav1.ObjectNameField, r.name).String()
	if r.kind == secrets {
		return newFeed(r.String(), client.Secrets(r.namespace), selector)
	}
	return newFeed(r.String(), client.ConfigMaps(r.namespace), selector)
}

// referencesOf finds what a pod's variables, volumes and image pulls need. The
// result is not nil.
func referencesOf(pod *v1.Pod) sets.Set[reference] {
	found := sets.New[reference]()
	configMapNames, secretNames := podspec.References(pod)
	for name := range configMapNames {
		found.Insert(reference{configMaps, pod.Namespace, name})
	}
	for name := range secretNames {
		found.Insert(reference{secrets, pod.Namespace, name})
	}
	return found
}
