package offline

import (
	"context"
	"encoding/json"
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Certificates is the interface of that name in package pod/volume.
type Certificates interface {
	TrustAnchors(ctx context.Context, pod *v1.Pod, projection *v1.ClusterTrustBundleProjection) ([]byte, error)
	Credentials(ctx context.Context, pod *v1.Pod, volume *v1.Volume, index int) (key, chain []byte, err error)
	OnChange(func(pod types.UID))
	Forget(pod types.UID)
}

// savedCertificate is the content of a podCertificate or, without a key, of a clusterTrustBundle.
type savedCertificate struct {
	Key string `json:"key,omitempty"`
	PEM string `json:"pem"`
}

// Certificates returns a provider that saves what another gives pods, and gives recalled pods the same.
func (c *Cache) Certificates(live Certificates) Certificates { return certificates{live, c} }

type certificates struct {
	Certificates
	cache *Cache
}

func (c certificates) TrustAnchors(ctx context.Context, pod *v1.Pod, projection *v1.ClusterTrustBundleProjection) ([]byte, error) {
	selection, _ := json.Marshal(projection) // API types always encode.
	given, err := c.provide(pod.UID, "clusterTrustBundle "+string(selection), func() (savedCertificate, error) {
		anchors, err := c.Certificates.TrustAnchors(ctx, pod, projection)
		return savedCertificate{PEM: string(anchors)}, err
	})
	return []byte(given.PEM), err
}

func (c certificates) Credentials(ctx context.Context, pod *v1.Pod, volume *v1.Volume, index int) (key, chain []byte, err error) {
	given, err := c.provide(pod.UID, fmt.Sprintf("podCertificate %s/%d", volume.Name, index), func() (savedCertificate, error) {
		key, chain, err := c.Certificates.Credentials(ctx, pod, volume, index)
		return savedCertificate{string(key), string(chain)}, err
	})
	return []byte(given.Key), []byte(given.PEM), err
}

// OnChange also tells of each recalled pod when the API server is back.
func (c certificates) OnChange(listener func(pod types.UID)) {
	c.Certificates.OnChange(listener)
	c.cache.change(func() { c.cache.listeners = append(c.cache.listeners, listener) })
}

func (c certificates) provide(pod types.UID, name string, ask func() (savedCertificate, error)) (savedCertificate, error) {
	var saved savedCertificate
	var standsIn, recalled bool
	c.cache.change(func() {
		if e := c.cache.entries[pod]; e != nil && c.cache.isCutOff(e) {
			saved, standsIn = e.certificates[name]
			recalled = e.isRecalled()
		}
	})
	if standsIn && recalled {
		return saved, nil
	}

	fresh, err := ask()
	if err != nil && standsIn {
		return saved, nil
	}
	if err != nil {
		return savedCertificate{}, err
	}
	c.cache.change(func() {
		if e := c.cache.entries[pod]; e != nil {
			put(&e.certificates, name, fresh)
			c.cache.touch(e)
		}
	})
	return fresh, nil
}
