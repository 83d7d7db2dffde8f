// Package csrclient is as much of a clientset as client-go's certificate manager
// calls. A whole one would link the clients of every API group.
package csrclient

import (
	"context"
	"k8s.io/client-go/kubernetes"
	certificatesv1 "k8s.io/client-go/kubernetes/typed/certificates/v1"
	certificatesv1beta1 "k8s.io/client-go/kubernetes/typed/certificates/v1beta1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/certificate"

	"github.com/nodekit/nodekit/internal/wallclock"
)

type client struct {
	kubernetes.Interface
	v1      certificatesv1.CertificatesV1Interface
	v1beta1 certificatesv1beta1.CertificatesV1beta1Interface
}

// New returns a clientset whose only usable methods are those for certificates.
func New(config *rest.Config) (kubernetes.Interface, error) {
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	var c client
	if c.v1, err = certificatesv1.NewForConfigAndClient(config, httpClient); err != nil {
		return nil, err
	}
	if c.v1beta1, err = certificatesv1beta1.NewForConfigAndClient(config, httpClient); err != nil {
		return nil, err
	}
	return c, nil
}

func (c client) CertificatesV1() certificatesv1.CertificatesV1Interface { return c.v1 }

func (c client) CertificatesV1beta1() certificatesv1beta1.CertificatesV1beta1Interface {
	return c.v1beta1
}

// AwaitOversleep returns nil once the clock has jumped so far that a certificate manager
// which was started now must be replaced, or else ctx's error. A manager works out just
// once how long to sleep until the renewal. A new one drops a request that awaits approval.
func AwaitOversleep(ctx context.Context, store certificate.Store) error {
	began := wallclock.Now(ctx)
	for wallclock.Now(ctx).AwaitJump(ctx) == nil {
		current, err := store.Current()
		if err != nil {
			continue
		}
		// A renewal is due by nine tenths of the life, so half of the rest can be spared.
		life := current.Leaf.NotAfter.Sub(current.Leaf.NotBefore)
		if began.Drift(ctx).Abs() > life/20 {
			return nil
		}
	}
	return ctx.Err()
}
