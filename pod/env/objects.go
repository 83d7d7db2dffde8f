package env

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	corev1listers "k8s.io/client-go/listers/core/v1"
)

// Objects reads the API objects that variables come from. [Listers] is one, and
// so is the Cache of package pod/objects.
type Objects interface {
	// GetConfigMap and GetSecret report a missing object with an error that
	// apierrors.IsNotFound recognises. Only that makes an optional reference empty.
	GetConfigMap(ctx context.Context, namespace, name string) (*v1.ConfigMap, error)
	GetSecret(ctx context.Context, namespace, name string) (*v1.Secret, error)
	// ListServices should fail, not wait, while it does not know the Services. A
	// static pod then starts without them.
	ListServices(ctx context.Context, namespace string) ([]*v1.Service, error)
}

// Listers reads [Objects] from client-go's listers, which should have synced.
// Without a lister of Services there are none. Without one of the others, a
// reference to such an object is an error.
type Listers struct {
	ConfigMaps corev1listers.ConfigMapLister
	Secrets    corev1listers.SecretLister
	Services   corev1listers.ServiceLister
}

// GetConfigMap implements [Objects].
func (l Listers) GetConfigMap(_ context.Context, namespace, name string) (*v1.ConfigMap, error) {
	if l.ConfigMaps == nil {
		return nil, fmt.Errorf("can't read configmap %q: this node has no source of ConfigMaps", name)
	}
	return l.ConfigMaps.ConfigMaps(namespace).Get(name)
}

// GetSecret implements [Objects].
func (l Listers) GetSecret(_ context.Context, namespace, name string) (*v1.Secret, error) {
	if l.Secrets == nil {
		return nil, fmt.Errorf("can't read secret %q: this node has no source of Secrets", name)
	}
	return l.Secrets.Secrets(namespace).Get(name)
}

// ListServices implements [Objects].
func (l Listers) ListServices(_ context.Context, namespace string) ([]*v1.Service, error) {
	if l.Services == nil {
		return nil, nil
	}
	return l.Services.Services(namespace).List(labels.Everything())
}
